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
from faltung.plans import Plan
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
ALIGNMENT_BYTES = 16
_C: Any = torch._C
GUARDS: Any = _C._dynamo.guards
_address = torch.Tensor.data_ptr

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


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shape, has_channels_last(tensor)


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
    return tensor.numpy(force=True)


class _CpuCall:
    def __init__(self, direction: Direction, tensors: dict[str, torch.Tensor], options: dict[str, Any]) -> None:
        self._names, self.device = list(tensors), device_for(tensors["out"].device)
        self._shape, self._strides = tensors["out"].shape, tensors["out"].stride()
        arrays = {name: _as_array(tensor) for name, tensor in tensors.items()}
        self._call = calls.Call(calls.Job(problems.BUILDERS[direction], arrays, options, self.device, on_queue=False))
        self.problem = self._call.problem

    def __call__(self, *given: torch.Tensor) -> torch.Tensor:
        out = given[0].new_empty_strided(self._shape, self._strides)
        arrays = dict(zip(self._names, map(_as_array, (*given, out)), strict=True))
        with_threads_asleep(functools.partial(self._call.on_host, arrays))
        for observe in observers:
            observe(self.problem, self.device)
        return out


class _CudaCall:
    """It allocates as PyTorch's compiled code does, which costs less than the public functions."""

    def __init__(
        self,
        direction: Direction,
        tensors: dict[str, torch.Tensor],
        options: dict[str, Any],
        wanted: torch.dtype | None,
    ) -> None:
        from faltung.runtime.cuda import StreamExecutable  # needs cuda-bindings, which CPU builds of PyTorch lack

        out, self._options = tensors["out"], options
        excess = {name: t.data_ptr() % ALIGNMENT_BYTES for name, t in tensors.items()}
        views = {
            name: View(DTYPES[t.dtype], tuple(t.shape), t.stride(), excess[name] // t.element_size())
            for name, t in tensors.items()
        }
        self.problem, self.device = problems.BUILDERS[direction](views, options)[0], device_for(out.device)
        starts = {self.problem.result.buffer if name == "out" else name: -excess[name] for name in tensors}
        self._index, self._result = out.device.index, (tuple(out.shape), out.stride(), out.dtype)

        def upload(array: Array) -> torch.Tensor:
            return torch.from_numpy(array.view(np.uint8)).to(out.device)

        def build(plan: Plan) -> StreamExecutable:
            widened = plan.unrounded() if wanted == torch.float32 else None
            self._result = (*self._result[:2], torch.float32 if widened else out.dtype)
            return StreamExecutable(self.device, self._index, widened or plan, starts, upload)

        self._solution, self._executable = choose(self.problem, self.device, options, build)

    def __call__(self, *given: torch.Tensor) -> torch.Tensor:
        log_call(self.problem, self._options, self._solution)
        nbytes, stream = self._executable.scratch_bytes, _C._cuda_getCurrentRawStream(self._index)
        previous, scratch = _C._cuda_exchangeDevice(self._index), 0
        try:
            if stream and _C._cuda_isCurrentStreamCapturing():
                _captured.add(self)
            out: torch.Tensor = GUARDS._empty_strided_cuda(*self._result)
            scratch = nbytes and _C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)
            self._executable(stream, *map(_address, given), _address(out), scratch)
        finally:
            if scratch:
                _C._cuda_cudaCachingAllocator_raw_delete(scratch)
            if previous != self._index:
                _C._cuda_maybeExchangeDevice(previous)
        for observe in observers:
            observe(self.problem, self.device)
        return out


Call = _CpuCall | _CudaCall
_calls: dict[object, Call] = {}
_captured: set[_CudaCall] = set()  # a graph may replay them after the cache has dropped them
settings.choice_caches.append(_calls)


def allows_tf32(tensor: torch.Tensor) -> bool:
    is_open = tensor.dtype is torch.float32 and tensor.is_cuda
    return is_open and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def prepare(
    direction: Direction,
    given: Sequence[torch.Tensor],
    geometry: Geometry,
    layout: Layout | None = None,
    wanted: torch.dtype | None = None,
) -> Call:
    """For tensors like the `given` operands and any bias. `layout` is that of a gradient.

    The result has the operands' type, or the `wanted` one if that costs nothing.
    """
    tensors, (a, b), options = dict(zip(_OPERANDS[direction], given, strict=False)), given[:2], geometry.options()
    is_mixed = b.dtype != a.dtype or given[-1].dtype not in (a.dtype, torch.float32)
    if is_mixed or any(t.dtype not in DTYPES or t.device != a.device for t in given):
        found = ", ".join(f"{name} is {t.dtype} on {t.device}" for name, t in tensors.items())
        raise DTypeError(f"The tensors need one device and one real floating-point type, but {found}.")
    if layout is None:
        out = empty(a, faltung.output_shape(a.shape, b.shape, **options), has_channels_last(a) or has_channels_last(b))
    else:
        out, options["shape"] = empty(a, *layout), tuple(layout[0])
    options["allow_tf32"], tensors["out"] = allows_tf32(a), out
    return _CudaCall(direction, tensors, options, wanted) if a.is_cuda else _CpuCall(direction, tensors, options)


def run(
    direction: Direction, given: Sequence[torch.Tensor], geometry: Geometry, layout: Layout | None = None
) -> torch.Tensor:
    """All but the tensors are hashable."""
    kinds = [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT_BYTES) for t in given]
    key = (direction, geometry, layout, allows_tf32(given[0]), *kinds)
    return (_calls.get(key) or calls.remember(_calls, key, prepare(direction, given, geometry, layout)))(*given)
