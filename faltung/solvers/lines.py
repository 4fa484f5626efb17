"""Launches of the CPU kernels that move lines of vectors: the host's half of kernels/lines.h and transform_lines.cl."""

import math
from collections.abc import Mapping
from dataclasses import replace

from faltung.kernels.macros import ceil_div, even_size, launch, round_up
from faltung.plans import PACKED, DeviceInfo, Launch
from faltung.problem import FLOAT32, FLOAT64, INT32, DType, Epilogue, Problem, Tensor
from faltung.problem.dtypes import INT8_PAIR
from faltung.problem.tensor import CHANNEL, DEPTH, GROUP, HEIGHT, ITEM, SPATIAL, WIDTH, dense_strides
from faltung.solvers.cost import CPU_CACHE_BYTES
from faltung.solvers.winograd_matrices import Axes, spelled, transforms
from faltung.solvers.workspace import Workspace

TAPS = (WIDTH, HEIGHT, DEPTH)
FILTERS_LAST = (GROUP, *SPATIAL, CHANNEL, ITEM)
UNCHANGED: Axes = (transforms(1, 1), transforms(1, 1))
_CACHE_BYTES = 24 * 1024  # of the first level, that a transform may fill
Defines = dict[str, int | str]


def term_type(problem: Problem) -> DType:
    return {FLOAT64: FLOAT64, INT8_PAIR: INT32}.get(problem.dtype, FLOAT32)


def lanes_of(problem: Problem, device: DeviceInfo) -> int:
    return max(device.vector_width * 4 // term_type(problem).itemsize, 4)


def line_launch(
    kernel: str,
    problem: Problem,
    device: DeviceInfo,
    reads: Mapping[str, Tensor],
    groups: int,
    defines: Defines,
    sizes: Mapping[str, int],
    reach: int = 0,
    varying: tuple[str, ...] = (),
) -> Launch:
    common: Defines = dict(OUT_LANES=lanes_of(problem, device), PREFETCHES=device.prefetches)
    common["READS_AHEAD"] = device.prefetches and problem.nbytes > 2 * CPU_CACHE_BYTES
    common |= dict(TERM_TYPE=f"STORED({term_type(problem).name})", IN_PAIRS=problem.dtype == INT8_PAIR)
    return launch(
        f"{kernel}.cl",
        kernel,
        problem,
        device,
        reads,
        groups=groups,
        group_size=1,
        defines=common | defines,
        sizes={**sizes, **{f"{name}_END": tensor.span.stop for name, tensor in reads.items()}},
        reach=reach,
        varying=(*varying, "_OFFSET", "IMAGE_STRIDE_1", "FEATURES_STRIDE_1"),  # so that chunks share programs
        weights_only=problem.result.buffer == PACKED,
    )


def spread_out(
    workspace: Workspace, dtype: DType, shape: tuple[int, ...], order: tuple[int, ...], pitch: int, packed: bool = False
) -> Tensor:
    """Its fastest axis is padded, and its groups lie an odd number of lines apart, in different sets of a cache."""
    padded = [1, *(round_up(size, pitch) if axis == order[-1] else size for axis, size in enumerate(shape) if axis)]
    stride = round_up(math.prod(padded), 16) | 16
    room = workspace.take(dtype, (1, 1, 1, 1, 1, shape[GROUP] * stride), range(6), packed=packed)
    return replace(room, shape=shape, strides=(stride, *dense_strides(padded, order)[1:]))


def _matrices(axes: Axes, name: str, back: bool, problem: Problem) -> Defines:
    return spelled(axes, name, back, problem.dtype == FLOAT64) | dict(OF_FILTERS=name == "filters")


def transform_filters(
    problem: Problem, device: DeviceInfo, axes: Axes, w: Tensor, points: Tensor, strip: int
) -> Launch:
    """To `points` in strips, if those are PACKED, and else back from them to the problem's result."""
    back, lanes, taps = points.buffer != PACKED, lanes_of(problem, device), math.prod(w.spatial)
    length, step, _ = w.run(TAPS)
    has_taps_last = taps > 1 and length == taps and abs(step) == 1
    if back:
        has_taps_last = w.shape[WIDTH] > 1 and problem.writes_evenly((*TAPS, CHANNEL)) and step > 0
    fitting = max(min(_CACHE_BYTES, device.local_bytes) // (taps * lanes * points.dtype.itemsize), 1)
    pitch = min(w.shape[CHANNEL], fitting if fitting < lanes else fitting // lanes * lanes)
    defines = _matrices(axes, "filters", back, problem) | dict(zip("TRS", w.spatial, strict=True))
    defines |= dict(PITCH=pitch, STRIP=strip, TAPS_LAST=has_taps_last, FLIPPED=step < 0, TURNS=w.order[-1] != ITEM)
    sizes = dict(zip("GKC", w.shape, strict=False)) | dict(FILTERS_PITCH=round_up(w.shape[ITEM], lanes))
    return line_launch(
        "transform_lines",
        problem if back else problem.with_result(points, Epilogue()),
        device,
        {"SOURCE": points if back else w},
        w.shape[GROUP] * ceil_div(w.shape[ITEM], strip) * ceil_div(w.shape[CHANNEL], pitch),
        defines,
        sizes,
        reach=points.span.stop + strip * points.size,
    )


def transform_images(
    chunk: Problem, device: DeviceInfo, axes: Axes, name: str, images: Tensor, points: Tensor, back: bool
) -> Launch:
    """`name` is that of one of the Transforms. Only the way back applies the chunk's epilogue."""
    lanes, channels = lanes_of(chunk, device), images.shape[CHANNEL]
    gaps = [dilation if axis.points > 1 else 1 for dilation, axis in zip(chunk.dilation[1:], axes, strict=True)]
    pads = [
        pad if axis.points > 1 and name == "image" else 0 for pad, axis in zip(chunk.padding[1:], axes, strict=True)
    ]
    column_bytes = axes[0].points * gaps[1] * points.dtype.itemsize
    room = min(4 * _CACHE_BYTES, device.local_bytes - 256)
    widest = max(room // (column_bytes * (axes[1].points + 3 * axes[1].step)) // lanes, 1) * lanes
    pitch = even_size(channels, min(widest, 128 if images.channels_last else 32), lanes)
    steps = max(min((room // (column_bytes * pitch) - axes[1].points) // axes[1].step + 1, 32), 1)
    defines = _matrices(axes, name, back, chunk) | dict(GAP_H=gaps[0], GAP_W=gaps[1], PITCH=pitch, RUN_STEPS=steps)
    sizes = dict(zip("GNCDHW", images.shape, strict=True)) | dict(PAD_H=pads[0], PAD_W=pads[1])
    _, blocks_h, blocks_w = points.spatial
    return line_launch(
        "transform_lines",
        chunk if back else chunk.with_result(points, Epilogue()),
        device,
        {"SOURCE": points if back else images},
        math.prod(images.shape[:2])
        * images.shape[DEPTH]
        * blocks_h
        * ceil_div(blocks_w, steps * gaps[1])
        * ceil_div(channels, pitch),
        defines | dict(TURNS=not images.channels_last),
        sizes | dict(BLOCKS_H=blocks_h, BLOCKS_W=blocks_w),
        varying=("N", "H", "_STRIDE_1", "_STRIDE_4"),
    )
