"""A checkpoint's tensors as a safetensors file, for tools that do not know castore."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from castore.errors import Conflict, StorageError, UsageError
from castore.system import host
from castore.values import arrays, tensors
from castore.values.outline import Path, show_path


class Exported(NamedTuple):
    tensors: int
    left_out: list[str]  # the names of the values that are no tensors


def require_ready(file: str, overwrite: bool) -> None:
    """What can be known before the checkpoint is read."""
    try:
        import safetensors  # noqa: F401
    except ImportError:
        raise UsageError(
            "exporting needs the safetensors package", hint="pip install 'castore[export]'"
        ) from None
    if not overwrite and os.path.lexists(file):
        raise Conflict(f"{file} already exists", hint="choose another name, or pass --force")


def export(value: Any, path: Path, file: str) -> Exported:
    """Write the tensors in `value`, which was at `path`. Each is named by its keys, with dots."""
    found: dict[str, Any] = {}
    left_out = []
    for steps, leaf in _leaves((), value):
        name = ".".join(map(str, steps or path[-1:]))
        if not (tensors.is_tensor(leaf) or arrays.is_array(leaf)):
            left_out.append(name)
        elif found.setdefault(name, leaf) is not leaf:
            raise UsageError(
                f"two tensors in {show_path(path)} would both be named {name!r}",
                hint="export each part with its own --key",
            )
    if not found:
        raise UsageError(
            f"{show_path(path)} holds no tensor or array",
            hint="`castore show` prints the checkpoint, and `castore extract` writes its files",
        )
    _write(found, file)
    return Exported(len(found), left_out)


def _leaves(steps: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for step, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves((*steps, step), item)
    else:
        yield steps, value


def _write(found: dict[str, Any], file: str) -> None:
    """Under a temporary name first, so that a failure never leaves half a file."""
    from safetensors import SafetensorError

    temp = os.path.join(os.path.dirname(file), f".castore-{host.token()}")
    try:
        with open(temp, "xb"):  # the library would make it private, whatever the umask
            mode = os.stat(temp).st_mode
        _save(found, temp)
        os.chmod(temp, mode)
        with open(temp, "rb") as written:
            os.fsync(written.fileno())
        os.replace(temp, file)
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise StorageError(
            f"can't write {file}: {getattr(error, 'strerror', None) or error}",
            hint="check that folder and the free space, and that safetensors has every dtype",
        ) from error
    finally:
        with suppress(OSError):
            os.unlink(temp)


def _save(found: dict[str, Any], file: str) -> None:
    if not any(map(tensors.is_tensor, found.values())):
        from safetensors import numpy as for_numpy

        for_numpy.save_file({name: _row_major(each) for name, each in found.items()}, file)
        return
    from safetensors import torch as for_torch

    torch, memories, apart = sys.modules["torch"], set(), {}
    for name, each in found.items():
        tensor = tensors.row_major(each if tensors.is_tensor(each) else torch.tensor(each))
        memory = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if memory in memories else tensor  # the format has no ties
        memories.add(memory)
    for_torch.save_file(apart, file, metadata={"format": "pt"})


def _row_major(array: Any) -> Any:
    return array if array.flags.c_contiguous else array.copy(order="C")
