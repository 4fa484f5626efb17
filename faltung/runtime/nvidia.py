"""What NVIDIA's OpenCL lacks for Hopper: the sm_90a target, and descriptors for the tensor copy engine."""

import ctypes
import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from faltung.errors import DeviceError
from faltung.plans import TensorMap, TensorMaps
from faltung.problem.dtypes import Array

MAP_BYTES = 128
_OPEN, _CLOSE = "/*@", "@*/"
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType. Copies only move bits.
_NO_INTERLEAVE, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 3, 2, 0
_PLACEHOLDER_ADDRESS = 1 << 32


def is_hidden_in(text: str) -> bool:
    """Whether a source hides sm_90a instructions from the OpenCL compiler, which rejects them, in PTX comments."""
    return _OPEN in text


def register_limits(text: str) -> list[int]:
    """The program's limit, if it has one. Left alone, the compiler spends registers until few work-groups fit."""
    return [int(count) for count in re.findall(r"^#define MAX_REGISTERS (\d+)$", text, re.MULTILINE)]


def retarget(ptx: bytes) -> bytes:
    """The PTX for sm_90a, with the hidden instructions uncovered.

    One resident work-group a multiprocessor fixes the register count at entry, which `setmaxnreg` needs.
    """
    text = re.sub(r"\.target sm_\w+", ".target sm_90a", ptx.decode())
    text = re.sub(r"(\.reqntid [^\n]*)", r"\1\n.minnctapersm 1", text)
    return text.replace(_OPEN, "").replace(_CLOSE, "").encode()


def _check(status: int, call: str) -> None:
    if status:
        raise DeviceError(f"NVIDIA's driver returned error {status} from {call}.")


@functools.cache
def _driver() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """The driver's library, and the context that its encoders need. They run on the host, so any device serves."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"NVIDIA's driver library did not load: {error}") from None
    context = ctypes.c_void_p()
    _check(cuda.cuInit(0), "cuInit")
    _check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), "cuDevicePrimaryCtxRetain")
    return cuda, context


def _array(kind: Any, values: Iterable[int]) -> Any:
    entries = list(values)
    return (kind * len(entries))(*entries)


def _encode_one(cuda: ctypes.CDLL, recipe: TensorMap) -> Array:
    spare = np.zeros(2 * MAP_BYTES, np.uint8)
    descriptor = spare[-spare.ctypes.data % MAP_BYTES :][:MAP_BYTES]
    itemsize, rank = recipe.dtype.itemsize, len(recipe.shape)
    tensor = (
        ctypes.c_void_p(descriptor.ctypes.data),
        _UNSIGNED_OF_SIZE[itemsize],
        rank,
        ctypes.c_void_p(_PLACEHOLDER_ADDRESS),
        _array(ctypes.c_uint64, recipe.shape),
        _array(ctypes.c_uint64, (stride * itemsize for stride in recipe.strides)),
    )
    manner = (_NO_INTERLEAVE, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS)
    if recipe.corners:
        lower, upper = (_array(ctypes.c_int, corner) for corner in zip(*recipe.corners, strict=True))
        steps = _array(ctypes.c_uint32, (1, *recipe.steps, 1))
        status = cuda.cuTensorMapEncodeIm2col(*tensor, lower, upper, *recipe.box, steps, *manner)
    else:
        box, steps = _array(ctypes.c_uint32, recipe.box), _array(ctypes.c_uint32, [1] * rank)
        status = cuda.cuTensorMapEncodeTiled(*tensor, box, steps, *manner)
    _check(status, f"encoding {recipe}")
    return descriptor


def encode(maps: TensorMaps) -> Array:
    """The contents of the buffer. OpenCL does not tell the host an address, so kernels put those in themselves."""
    cuda, context = _driver()
    _check(cuda.cuCtxPushCurrent_v2(context), "cuCtxPushCurrent")
    try:
        descriptors = [_encode_one(cuda, recipe) for recipe in maps.recipes]
    finally:
        cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    return np.tile(np.concatenate(descriptors), maps.copies)
