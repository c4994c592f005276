"""NumPy arrays and PyTorch tensors as raw buffers. Neither library is imported until needed."""

import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

from castore.errors import Unregistered

Fill = Callable[[memoryview], None]
Described = tuple[str, dict[str, Any], memoryview]


def describe(value: Any) -> Described | None:
    """An array's tag, layout and bytes. Raises TypeError for one that can't come back whole."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return _describe_array(numpy, value)
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        return _describe_tensor(torch, value)
    return None


def _describe_array(numpy: Any, value: Any) -> Described:
    array = numpy.asarray(value)
    if array.dtype.hasobject or array.dtype.metadata or array.dtype.isbuiltin == 2:
        raise TypeError(f"an array of dtype {array.dtype}")
    about = {"dtype": numpy.lib.format.dtype_to_descr(array.dtype), "shape": list(array.shape)}
    if isinstance(value, numpy.generic):
        about["scalar"] = True
    elif array.flags.f_contiguous and not array.flags.c_contiguous:
        about["fortran"], array = True, array.T
    return "ndarray", about, _array_bytes(numpy, numpy.ascontiguousarray(array))


def _array_bytes(numpy: Any, array: Any) -> memoryview:
    return memoryview(array.reshape(-1).view(numpy.uint8) if array.nbytes else bytearray())


def _describe_tensor(torch: Any, value: Any) -> Described:
    if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
        raise TypeError("a sparse, quantized, nested or meta tensor")
    about = {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    flags = {"grad": value.requires_grad, "parameter": type(value) is torch.nn.Parameter}
    dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return "tensor", about | {flag: True for flag in flags if flags[flag]}, _tensor_bytes(dense)


def _tensor_bytes(tensor: Any) -> memoryview:
    import ctypes

    size = tensor.numel() * tensor.element_size()
    if not size:
        return memoryview(bytearray())
    memory: Any = (ctypes.c_ubyte * size).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def rebuild(tag: str, about: dict[str, Any], size: int, fill: Fill) -> Any:
    """Make an array of `size` bytes, which `fill` writes straight into its memory."""
    library = _library("numpy" if tag == "ndarray" else "torch")
    shape = about["shape"]
    if tag == "ndarray":
        dtype = library.lib.format.descr_to_dtype(about["dtype"])
        _require_fit(not dtype.hasobject, shape, dtype.itemsize, size)
        array = library.empty(shape[::-1] if about.get("fortran") else shape, dtype)
        fill(_array_bytes(library, array))
        return array[()] if about.get("scalar") else array.T if about.get("fortran") else array
    dtype = vars(library).get(about["dtype"])
    _require_fit(isinstance(dtype, library.dtype), shape, getattr(dtype, "itemsize", 0), size)
    tensor = library.empty(shape, dtype=dtype, device="cpu")
    fill(_tensor_bytes(tensor))
    if about.get("parameter"):
        return library.nn.Parameter(tensor, requires_grad=bool(about.get("grad")))
    return tensor.requires_grad_(bool(about.get("grad")))


def _require_fit(plain: bool, shape: list[int], item_bytes: int, size: int) -> None:
    whole = len(shape) <= 64 and all(type(length) is int for length in shape)
    if not (plain and whole and math.prod(shape) * item_bytes == size):
        raise ValueError("an array whose layout does not fit its bytes")


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Unregistered(
            f"the stored value holds an array that needs {name}", hint=f"install {name}"
        ) from None
