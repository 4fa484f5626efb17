"""Running one direction on PyTorch's tensors, in place: CPU tensors on the CPU device, CUDA tensors on their stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import faltung
from faltung import settings
from faltung.api import calls, problems
from faltung.api.arrays import View
from faltung.api.choosing import choose, log_call
from faltung.errors import DeviceError, DTypeError
from faltung.problem import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORWARD,
    Direction,
    Problem,
)
from faltung.problem.dtypes import Array
from faltung.runtime import Device, get_device, list_devices
from faltung.torch.threads import with_threads_asleep

DTYPES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32, torch.float64: FLOAT64}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_OPERANDS = {FORWARD: ("x", "w", "bias"), BACKWARD_DATA: ("y", "w"), BACKWARD_WEIGHTS: ("x", "y")}
_ALIGNMENT_BYTES = 16

Layout = tuple[Sequence[int], bool]
"""A shape, and whether the channels are last."""

observers: list[Callable[[Problem, Device], object]] = []
"""Each is told of every problem that runs. Gradients run in other threads, so this is not per thread."""


class Geometry(NamedTuple):
    stride: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def options(self) -> dict[str, Any]:
        options = self._asdict()
        options["padding"] = tuple(zip(options.pop("before"), options.pop("after"), strict=True))
        return options


def has_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() in _FORMATS and bool(tensor.stride(1) == 1) and not tensor.is_contiguous()


def empty(like: torch.Tensor, shape: Sequence[int], channels_last: bool) -> torch.Tensor:
    memory_format = _FORMATS[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


@functools.cache
def device_for(where: torch.device) -> Device:
    """A CUDA device needs the OpenCL one only to compile and to tune, so any of its model serves."""
    for row in list_devices():
        if where.type == "cuda" and row.kind == "GPU" and row.name == torch.cuda.get_device_name(where):
            return get_device(row.index)
    if where.type != "cpu":
        raise DeviceError(f"There is no OpenCL device for tensors on {where}. `faltung doctor` lists those there are.")
    return get_device() if get_device().hardware.is_cpu else get_device("CPU")


def _as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.detach().resolve_neg().numpy()


class _CpuCall:
    def __init__(self, direction: Direction, tensors: dict[str, torch.Tensor], options: dict[str, Any]) -> None:
        self._names, self.device = list(tensors), device_for(tensors["out"].device)
        arrays = {name: _as_array(tensor) for name, tensor in tensors.items()}
        self._call = calls.Call(calls.Job(problems.BUILDERS[direction], arrays, options, self.device, on_queue=False))
        self.problem = self._call.problem

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        arrays = dict(zip(self._names, map(_as_array, tensors), strict=True))
        with_threads_asleep(functools.partial(self._call.on_host, arrays))


class _CudaCall:
    def __init__(self, direction: Direction, tensors: dict[str, torch.Tensor], options: dict[str, Any]) -> None:
        from faltung.runtime.cuda import StreamExecutable  # needs cuda-bindings, which CPU builds of PyTorch lack

        self._where, self._options = tensors["out"].device, options
        views = {
            name: View(DTYPES[t.dtype], tuple(t.shape), t.stride(), t.data_ptr() % _ALIGNMENT_BYTES // t.element_size())
            for name, t in tensors.items()
        }
        self.problem, self.device = problems.BUILDERS[direction](views, options)[0], device_for(self._where)
        names = [self.problem.result.buffer if name == "out" else name for name in tensors]

        def upload(array: Array) -> torch.Tensor:
            return torch.from_numpy(array.view(np.uint8)).to(self._where)

        self._index = self._where.index
        build = functools.partial(StreamExecutable, self.device, self._index, names=names, upload=upload)
        self._solution, self._executable = choose(self.problem, self.device, options, build)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        log_call(self.problem, self._options, self._solution)
        if torch._C._cuda_isCurrentStreamCapturing():
            _captured.add(self)
        addresses = [tensor.data_ptr() & -_ALIGNMENT_BYTES for tensor in tensors]
        nbytes, stream = self._executable.scratch_bytes, torch._C._cuda_getCurrentRawStream(self._index)
        previous, scratch = torch._C._cuda_exchangeDevice(self._index), 0
        try:  # what torch.cuda.caching_allocator_alloc does, which costs less than a tensor
            scratch = nbytes and torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)
            self._executable([*addresses, scratch], stream)
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
            torch._C._cuda_maybeExchangeDevice(previous)


Prepared = tuple[_CpuCall | _CudaCall, torch.Size, tuple[int, ...]]
_calls: dict[object, Prepared] = {}
_captured: set[_CudaCall] = set()  # a graph may replay them after the cache has dropped them
settings.choice_caches.append(_calls)


def _allows_tf32(tensor: torch.Tensor) -> bool:
    is_open = tensor.dtype is torch.float32 and tensor.is_cuda
    return is_open and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _prepare(
    direction: Direction, given: Sequence[torch.Tensor], geometry: Geometry, layout: Layout | None
) -> Prepared:
    tensors, (a, b), options = dict(zip(_OPERANDS[direction], given, strict=False)), given[:2], geometry.options()
    if any(t.dtype != a.dtype or t.dtype not in DTYPES or t.device != a.device for t in given):
        found = ", ".join(f"{name} is {t.dtype} on {t.device}" for name, t in tensors.items())
        raise DTypeError(f"The tensors need one device and one real floating-point type, but {found}.")
    if layout is None:
        out = empty(a, faltung.output_shape(a.shape, b.shape, **options), has_channels_last(a) or has_channels_last(b))
    else:
        out, options["shape"] = empty(a, *layout), tuple(layout[0])
    options["allow_tf32"] = _allows_tf32(a)
    return (_CudaCall if a.is_cuda else _CpuCall)(direction, tensors | {"out": out}, options), out.shape, out.stride()


def run(
    direction: Direction, given: Sequence[torch.Tensor], geometry: Geometry, layout: Layout | None = None
) -> torch.Tensor:
    """`given` has the operands and any bias, and `layout` is that of a gradient. All but the tensors are hashable."""
    kinds = [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % _ALIGNMENT_BYTES) for t in given]
    key = (direction, geometry, layout, _allows_tf32(given[0]), *kinds)
    call, shape, strides = _calls.get(key) or calls.remember(_calls, key, _prepare(direction, given, geometry, layout))
    out = given[0].new_empty_strided(shape, strides)
    call((*given, out))
    for observe in observers:
        observe(call.problem, call.device)
    return out
