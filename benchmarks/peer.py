"""A problem as PyTorch runs it: with cuDNN on a GPU, and oneDNN on a CPU."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from faltung.problem import BACKWARD_DATA, FORWARD, INT8, Problem, Tensor
from faltung.problem.command import layout_name
from faltung.problem.dtypes import Array

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False


def describe() -> str:
    library = f"cuDNN {torch.backends.cudnn.version()}" if torch.cuda.is_available() else "oneDNN"  # type: ignore[no-untyped-call]
    return f"PyTorch {torch.__version__} with {library}"


def as_array(problem: Problem, tensor: Tensor, storage: Array) -> Array:
    """x, w or y with PyTorch's axes, over its flat storage."""
    name, shape = layout_name(problem, tensor), problem.plain_shape(tensor)
    if name is None:
        raise ValueError("A workload must use the usual layouts.")
    letters = "NC" + "DHW"[3 - problem.rank :]
    stored = storage.reshape([shape[letters.index(letter)] for letter in name])
    return stored.transpose([name.index(letter) for letter in letters])


def _tensors(problem: Problem, inputs: Mapping[str, Array], where: str) -> list[torch.Tensor]:
    """x, w and y. PyTorch has no int8 convolution, so its fastest floating-point type stands in."""
    stand_in = torch.float16 if where == "cuda" else torch.float32
    dtype = stand_in if problem.dtype == INT8 else getattr(torch, problem.dtype.name)
    tensors = []
    for tensor in problem.x, problem.w, problem.y:
        layout = as_array(problem, tensor, np.empty(tensor.size, np.uint8))
        if tensor.buffer in inputs:
            storage = torch.from_numpy(inputs[tensor.buffer].view(np.uint8)).to(where)
            storage = storage.view(getattr(torch, tensor.dtype.name)).to(dtype)
        else:
            storage = torch.empty(tensor.size, dtype=dtype, device=where)
        tensors.append(storage.as_strided(layout.shape, layout.strides))
    return tensors


def call(problem: Problem, inputs: Mapping[str, Array], where: str, prepacked: bool = False) -> Callable[[], object]:
    """One run, on tensors of its own."""
    x, w, y = _tensors(problem, inputs, where)
    per_axis = (problem.stride, problem.padding, problem.dilation, problem.output_padding)
    stride, padding, dilation, extra = (values[3 - problem.rank :] for values in per_axis)
    options = (stride, padding, dilation, problem.transposed, extra, problem.groups)
    can_pack = problem.rank == 2 and w.dtype == torch.float32  # in 16 bits, only some CPUs can
    if prepacked and can_pack and problem.direction is FORWARD and not problem.transposed:
        geometry = (padding, stride, dilation, problem.groups)
        packed = torch.ops.mkldnn._reorder_convolution_weight(w, *geometry, x.shape)
        return lambda: torch.ops.mkldnn._convolution_pointwise(x, packed, None, *geometry, "none", [], "")
    if problem.direction is FORWARD:
        return lambda: torch.ops.aten.convolution(x, w, None, *options)
    wanted = [problem.direction is BACKWARD_DATA, problem.direction is not BACKWARD_DATA, False]
    return lambda: torch.ops.aten.convolution_backward(y, x, w, None, *options, wanted)


def graph_timer(calls: list[Callable[[], object]], count: int) -> Callable[[], float]:
    """Returns a function that replays `count` runs, taking the calls in turn, and gives the ms of one."""
    calls[0]()  # cuDNN searches
    graph, results = torch.cuda.CUDAGraph(), dict[int, object]()
    with torch.cuda.graph(graph):
        for i in range(count):
            results[i % len(calls)] = calls[i % len(calls)]()  # kept, so that the results rotate as ours do

    def timer(_kept: object = (calls, results)) -> float:  # the graph uses their memory
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        graph.replay()  # keeps the device busy while the next is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / count

    return timer


def kernel_names(run: Callable[[], object]) -> list[str]:
    """The GPU kernels of one run, the longest first."""
    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    return [event.key[:120] for event in events if event.device_time_total]
