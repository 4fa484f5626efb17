"""What NVIDIA's OpenCL lacks for Hopper: the sm_90a target, and descriptors for the tensor copy engine."""

import ctypes
import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyopencl as cl

from faltung.errors import DeviceError, OutOfMemoryError
from faltung.plans import TensorMap, TensorMaps
from faltung.problem.dtypes import Array
from faltung.runtime import cache

MAP_BYTES = 128
_OPEN, _CLOSE = b"/*@", b"@*/"
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType. Copies only move bits.
_NO_INTERLEAVE, _FILL_WITH_ZEROS = 0, 0
# By the bytes of a line: CUtensorMapInterleave, Swizzle, L2promotion and FloatOOBfill.
_MANNERS = {64: (_NO_INTERLEAVE, 2, 2, _FILL_WITH_ZEROS), 128: (_NO_INTERLEAVE, 3, 2, _FILL_WITH_ZEROS)}
_PLACEHOLDER_ADDRESS = 1 << 32
OUT_OF_MEMORY = 2  # CUresult
# The encoder takes 0.2 s to start and no time after that, so only a process's first results are kept on disk.
_CACHED_ENCODINGS, _encodings = 16, itertools.count()


def amended(binary: bytes, text: str) -> bytes:
    """A program's PTX with what its source could not tell the OpenCL compiler. Other programs stay as they are.

    Left alone, the assembler spends registers until few work-groups fit, so MAX_REGISTERS becomes its limit.
    Instructions of sm_90a, which the compiler rejects, come out of their comments. One resident work-group a
    multiprocessor fixes the register count at entry, which `setmaxnreg` needs.
    """
    limit = re.search(r"^#define MAX_REGISTERS (\d+)$", text, re.MULTILINE)
    directive = f".maxnreg {limit[1]}" if limit and b".maxnreg" not in binary else ""
    if _OPEN + b"wgmma" in binary:
        binary = for_hopper(binary).replace(_OPEN, b"").replace(_CLOSE, b"")
        directive = directive if limit else ".minnctapersm 1"
    return re.sub(rb"(\.reqntid [^\n]*)", rb"\1\n" + directive.encode(), binary) if directive else binary


def for_hopper(ptx: bytes) -> bytes:
    return re.sub(rb"\.target sm_\w+", b".target sm_90a", ptx)


def _check(status: int, call: str) -> None:
    if status == OUT_OF_MEMORY:
        raise OutOfMemoryError(f"NVIDIA's driver ran out of memory in {call}.")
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
    manner = _MANNERS[recipe.box[0] * itemsize]
    tensor = (
        ctypes.c_void_p(descriptor.ctypes.data),
        _UNSIGNED_OF_SIZE[itemsize],
        rank,
        ctypes.c_void_p(_PLACEHOLDER_ADDRESS),
        _array(ctypes.c_uint64, recipe.shape),
        _array(ctypes.c_uint64, (stride * itemsize for stride in recipe.strides)),
    )
    if recipe.corners:
        lower, upper = (_array(ctypes.c_int, corner) for corner in zip(*recipe.corners, strict=True))
        steps = _array(ctypes.c_uint32, (1, *recipe.steps, 1))
        status = cuda.cuTensorMapEncodeIm2col(*tensor, lower, upper, *recipe.box, steps, *manner)
    else:
        box, steps = _array(ctypes.c_uint32, recipe.box), _array(ctypes.c_uint32, [1] * rank)
        status = cuda.cuTensorMapEncodeTiled(*tensor, box, steps, *manner)
    _check(status, f"encoding {recipe}")
    return descriptor


def _encode_all(recipes: tuple[TensorMap, ...]) -> bytes:
    cuda, context = _driver()
    _check(cuda.cuCtxPushCurrent_v2(context), "cuCtxPushCurrent")
    try:
        return b"".join(_encode_one(cuda, recipe).tobytes() for recipe in recipes)
    finally:
        cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def encode(maps: TensorMaps, device: cl.Device) -> Array:
    """The contents of the buffer. OpenCL does not tell the host an address, so kernels put those in themselves."""
    path = cache.file_for(device, repr((maps.recipes, _MANNERS))) if next(_encodings) < _CACHED_ENCODINGS else None
    if (descriptors := cache.read(path)) is None:
        descriptors = _encode_all(maps.recipes)
        cache.write(path, descriptors)
    return np.tile(np.frombuffer(descriptors, np.uint8), maps.copies)
