"""NumPy and pyopencl arrays as strided views of flat storage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import as_strided

from faltung.errors import ArgumentError, DTypeError
from faltung.problem import DType
from faltung.problem.describe import element_type
from faltung.problem.dtypes import Array
from faltung.problem.tensor import dense_strides

_SPARSE = 4  # a host array is copied together if it spans this many times its elements
_OVERLAP_EFFORT = 100_000


@dataclass(frozen=True)
class View:
    """An array in the user's own axis order. Strides and offset are in elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def reach(self) -> tuple[int, int]:
        """How far the elements lie below the first one, and how many places they span."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_dense(self) -> bool:
        dense = dense_strides(self.shape, self.order)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))


def as_host_array(name: str, value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(f"{name} is a masked array, whose mask would be lost. Fill it first.")
    if name == "out" and not isinstance(value, np.ndarray):
        raise DTypeError(f"out is of type {type(value).__name__}, but must be an array to write to.")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(f"{name} is of type {type(value).__name__}, which NumPy cannot read: {error}") from None


def _in_elements(strides: Sequence[int], dtype: DType) -> tuple[int, ...]:
    return tuple(stride // dtype.itemsize for stride in strides)


def host_view(name: str, array: Array) -> tuple[View, Callable[[Array], Array]]:
    """The view, and the function that gives the flat storage of any array that is laid out like this one."""
    dtype = element_type(name, array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)
    view = View(dtype, array.shape, _in_elements(array.strides, dtype))
    below, span = view.reach
    order = view.order
    if not array.flags.aligned or array.dtype != dtype or span > _SPARSE * array.size or not span:
        compact = View(dtype, array.shape, dense_strides(array.shape, order))
        return compact, lambda given: np.array(given.transpose(order), dtype, order="C").reshape(-1)
    if view.is_dense:
        return view, lambda given: given.transpose(order).reshape(-1)
    lowest = tuple(slice(-1, None) if stride < 0 else slice(1) for stride in view.strides)

    def whole_span(given: Array) -> Array:
        return as_strided(given[lowest].view(f"u{dtype.itemsize}"), (span,), (dtype.itemsize,), writeable=False)

    return View(dtype, array.shape, view.strides, below), whole_span


def device_view(name: str, array: Any) -> View:
    dtype = element_type(name, array.dtype)
    if math.gcd(array.offset, *array.strides) % dtype.itemsize:
        raise ArgumentError(
            f"{name} has offset {array.offset} and strides {array.strides}, "
            f"which are not multiples of its {dtype.itemsize}-byte elements. Copy it first."
        )
    return View(dtype, array.shape, _in_elements(array.strides, dtype), array.offset // dtype.itemsize)


def check_within_buffer(name: str, view: View, data: Any) -> None:
    below, span = view.reach
    if span and (view.offset < below or (view.offset - below + span) * view.dtype.itemsize > data.size):
        raise ArgumentError(f"The offset and strides of {name} reach outside its buffer of {data.size} bytes.")


def _is_whole(data: Any) -> bool:
    return isinstance(data, cl.MemoryObjectHolder) and not data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)


def _stand_in(array: Any) -> tuple[object, Array]:
    """What owns a device array's memory, and a host array, never read, that lies as it does."""
    owner, address = array.base_data, 2**40 + array.offset
    if isinstance(owner, cl.MemoryObjectHolder) and (parent := owner.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)):
        owner, address = parent, address + array.base_data.get_info(cl.mem_info.OFFSET)
    if isinstance(owner, cl.SVMPointer):
        address, owner = owner.svm_ptr + array.offset, None
    layout = dict(data=(address, True), shape=array.shape, strides=array.strides, typestr=f"|V{array.dtype.itemsize}")
    return getattr(owner, "int_ptr", None), np.asarray(SimpleNamespace(__array_interface__=layout))


def check_no_overlap(out: Any, name: str, other: Any) -> None:
    if not isinstance(out, np.ndarray):
        ours, theirs = out.base_data, other.base_data
        if ours is None or theirs is None or (ours != theirs and _is_whole(ours) and _is_whole(theirs)):
            return
        (owner, out), (other_owner, other) = _stand_in(out), _stand_in(other)
        if owner != other_owner:
            return
    try:
        overlaps = np.shares_memory(out, other, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        overlaps = True
    if overlaps:
        raise ArgumentError(f"out overlaps {name}, which is still being read as out is written. Use another array.")
