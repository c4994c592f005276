"""NumPy arrays and PyTorch tensors as raw buffers. Neither library is imported until needed."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from castore.values import classes
from castore.values.refusals import Refused

Fill = Callable[[memoryview], None]


class Described(NamedTuple):
    tag: str
    layout: dict[str, Any]
    data: memoryview


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray


def is_dense_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    special = value.is_quantized or value.is_meta or value.is_nested
    return bool(value.layout == torch.strided and not special)


def dense_tensor(value: Any) -> Any:
    """A tensor's items on the CPU in row-major order, without a copy if they are so already."""
    return value.detach().cpu().resolve_conj().resolve_neg().contiguous()


def describe(value: Any) -> Described | None:
    """An array's tag, layout and bytes. Refuses one that can't come back whole."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return _describe_array(numpy, value)
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        return _describe_tensor(torch, value)
    return None


def describe_dtype(value: Any) -> Any:
    """The form of a NumPy dtype, or None for any other value."""
    numpy = sys.modules.get("numpy")
    if not numpy or not isinstance(value, numpy.dtype):
        return None
    form = numpy.lib.format.dtype_to_descr(value) if value.kind != "T" else None
    if form is None or value.metadata or rebuild_dtype(form) != value:
        raise Refused(f"the dtype {value}", "store `str(dtype)` instead")
    return form


def rebuild_dtype(form: Any) -> Any:
    return classes.library("numpy", "a dtype").lib.format.descr_to_dtype(form)


def _describe_array(numpy: Any, value: Any) -> Described:
    array = numpy.asarray(value)
    if array.dtype.hasobject or array.dtype.metadata or array.dtype.isbuiltin == 2:
        raise Refused(f"an array of dtype {array.dtype}", "use `.tolist()`, or a plain dtype")
    about = {"dtype": numpy.lib.format.dtype_to_descr(array.dtype), "shape": list(array.shape)}
    if isinstance(value, numpy.generic):
        about["scalar"] = True
    elif array.flags.f_contiguous and not array.flags.c_contiguous:
        about["fortran"], array = True, array.T
    return Described("ndarray", about, array_bytes(numpy.ascontiguousarray(array)))


def array_bytes(array: Any) -> memoryview:
    return memoryview(array.reshape(-1).view("u1") if array.nbytes else bytearray())


def _describe_tensor(torch: Any, value: Any) -> Described:
    if not is_dense_tensor(value):
        raise Refused("a sparse, quantized, nested or meta tensor", "convert it to a dense one")
    about: dict[str, Any] = {
        "dtype": str(value.dtype).removeprefix("torch."),
        "shape": list(value.shape),
    }
    flags = {"grad": value.requires_grad, "parameter": type(value) is torch.nn.Parameter}
    about |= {flag: True for flag in flags if flags[flag]}
    return Described("tensor", about, tensor_bytes(dense_tensor(value)))


def tensor_bytes(tensor: Any) -> memoryview:
    import ctypes

    size = tensor.numel() * tensor.element_size()
    if not size:
        return memoryview(bytearray())
    memory: Any = (ctypes.c_ubyte * size).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def rebuild(tag: str, about: dict[str, Any], size: int, fill: Fill) -> Any:
    """Make an array of `size` bytes, which `fill` writes straight into its memory."""
    library = classes.library("numpy" if tag == "ndarray" else "torch", "an array")
    shape = about["shape"]
    if tag == "ndarray":
        dtype = library.lib.format.descr_to_dtype(about["dtype"])
        _require_fit(not dtype.hasobject, shape, dtype.itemsize, size)
        array = library.empty(shape[::-1] if about.get("fortran") else shape, dtype)
        fill(array_bytes(array))
        return array[()] if about.get("scalar") else array.T if about.get("fortran") else array
    dtype = vars(library).get(about["dtype"])
    _require_fit(isinstance(dtype, library.dtype), shape, getattr(dtype, "itemsize", 0), size)
    tensor = library.empty(shape, dtype=dtype, device="cpu")
    fill(tensor_bytes(tensor))
    if about.get("parameter"):
        return library.nn.Parameter(tensor, requires_grad=bool(about.get("grad")))
    return tensor.requires_grad_(bool(about.get("grad")))


def _require_fit(plain: bool, shape: list[int], item_bytes: int, size: int) -> None:
    whole = len(shape) <= 64 and all(type(length) is int for length in shape)
    if not (plain and whole and math.prod(shape) * item_bytes == size):
        raise ValueError("an array whose layout does not fit its bytes")
