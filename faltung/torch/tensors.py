"""Running one direction on PyTorch's tensors, in place: CPU tensors on the CPU device, CUDA tensors on their stream."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from faltung import settings
from faltung.api import calls, problems
from faltung.api.arrays import View
from faltung.api.choosing import choose, log_call
from faltung.errors import DeviceError, DTypeError
from faltung.problem import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Direction, Problem
from faltung.problem.dtypes import Array
from faltung.runtime import Device, get_device, list_devices

DTYPES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32, torch.float64: FLOAT64}
Tensors = Mapping[str, torch.Tensor]
_ALIGNMENT_BYTES = 16

observers: list[Callable[[Problem, Device], object]] = []
"""Each is told of every problem that runs. Gradients run in other threads, so this is not per thread."""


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


def _run_on_cpu(direction: Direction, tensors: Tensors, options: dict[str, Any]) -> None:
    arrays = {name: _as_array(tensor) for name, tensor in tensors.items()}
    job = calls.Job(problems.BUILDERS[direction], arrays, options, device_for(tensors["out"].device), on_queue=False)
    calls.run(job)
    for observe in observers:
        observe(calls.Call(job).problem, job.device)


class _CudaCall:
    def __init__(self, direction: Direction, tensors: Tensors, options: dict[str, Any]) -> None:
        from faltung.runtime.cuda import StreamExecutable  # needs cuda-bindings, which CPU builds of PyTorch lack

        where, self.options = tensors["out"].device, options
        views = {
            name: View(DTYPES[t.dtype], tuple(t.shape), t.stride(), t.data_ptr() % _ALIGNMENT_BYTES // t.element_size())
            for name, t in tensors.items()
        }
        self.problem, self.device = problems.BUILDERS[direction](views, options)[0], device_for(where)
        self.buffers = [self.problem.result.buffer if name == "out" else name for name in tensors]

        def upload(array: Array) -> torch.Tensor:
            return torch.from_numpy(array.view(np.uint8)).to(where)

        build = functools.partial(StreamExecutable, self.device, where.index, upload=upload)
        self.solution, self.executable = choose(self.problem, self.device, options, build)


_cuda_calls: dict[object, _CudaCall] = {}
_captured: set[_CudaCall] = set()  # a graph may replay them after the cache has dropped them
settings.choice_caches.append(_cuda_calls)


def _run_on_cuda(direction: Direction, tensors: Tensors, options: dict[str, Any]) -> None:
    where, pointers = tensors["out"].device, [tensor.data_ptr() for tensor in tensors.values()]
    if tensors["out"].dtype == torch.float32:
        options["allow_tf32"] = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    layouts = [
        (t.shape, t.stride(), t.dtype, p % _ALIGNMENT_BYTES) for t, p in zip(tensors.values(), pointers, strict=True)
    ]
    key = (direction, where, *layouts, *options.values())
    call = _cuda_calls.get(key) or calls.remember(_cuda_calls, key, _CudaCall(direction, tensors, options))
    log_call(call.problem, call.options, call.solution)
    if torch.cuda.is_current_stream_capturing():
        _captured.add(call)
    nbytes = call.executable.scratch_bytes
    scratch = torch.empty(nbytes, dtype=torch.uint8, device=where) if nbytes else None
    addresses = {
        name: pointer - pointer % _ALIGNMENT_BYTES for name, pointer in zip(call.buffers, pointers, strict=True)
    }
    call.executable(
        addresses, 0 if scratch is None else scratch.data_ptr(), torch._C._cuda_getCurrentRawStream(where.index)
    )
    for observe in observers:
        observe(call.problem, call.device)


def run(direction: Direction, tensors: Tensors, options: dict[str, Any]) -> None:
    """`tensors` is by the name of the buffer, with "out" for the result. The options are hashable."""
    out = tensors["out"]
    for name, tensor in tensors.items():
        if tensor.dtype != out.dtype or tensor.dtype not in DTYPES or tensor.device != out.device:
            found = ", ".join(f"{other} is {t.dtype} on {t.device}" for other, t in tensors.items() if other != "out")
            raise DTypeError(
                f"The tensors need one device and one real floating-point type, but {found} ({name} differs)."
            )
    (_run_on_cuda if out.is_cuda else _run_on_cpu)(direction, tensors, options)
