"""Cutting long sums into splits, to fill the device and to keep them accurate, and adding the splits up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, even_size, round_up, walking_launch
from faltung.plans import PACKED, DeviceInfo, Launch
from faltung.problem import BACKWARD_WEIGHTS, Epilogue, Problem, Tensor
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import CHANNEL
from faltung.solvers.cost import launch_ms, overlapped_ms, traffic_ms
from faltung.solvers.product import Product, Tiling
from faltung.solvers.workspace import Workspace

LONGEST_SERIAL_SUM = 2**14  # in float32, for an error well within the limits
LONGEST_TENSOR_SUM = 2**14  # on tensor cores, which truncate, for a 16-bit result
_SHARERS = (64, 32, 8)  # work-items that may share a sum


@dataclass(frozen=True)
class Engine:
    """What it takes to schedule a main loop's jobs."""

    tile_rows: int
    tile_columns: int
    tile_depth: int
    term_ms: float  # one job's time for each term, while the device is full
    job_ms: float  # and for all else
    slots: int  # the jobs that run at once
    longest_sum: int  # that keeps the error within the limits


def _partial_bytes(problem: Problem) -> int:
    return problem.result.size * sum_type(problem.dtype).itemsize


def schedule(product: Product, engine: Engine, device: DeviceInfo, free_bytes: int) -> tuple[float, Tiling]:
    """The estimated time in ms of the best tiling, and that tiling. It exceeds `free_bytes` only for accuracy."""
    depth, partial_bytes = max(product.extents[2], 1), _partial_bytes(product.problem)
    tiles = product.jobs(Tiling(engine.tile_rows, engine.tile_columns, 1, depth))
    fewest = ceil_div(depth, engine.longest_sum)
    most = max(min(free_bytes // partial_bytes, ceil_div(depth, 2 * engine.tile_depth)), fewest)
    first_wave = ceil_div(fewest * tiles, engine.slots)
    filling = (waves * engine.slots // tiles for waves in range(first_wave, first_wave + 3))
    options = []
    for wanted in sorted({fewest, *(min(max(count, fewest), most) for count in filling)}):
        split_depth = round_up(ceil_div(depth, wanted), engine.tile_depth)
        splits = ceil_div(depth, split_depth)
        job_ms = engine.job_ms + engine.term_ms * split_depth * product.mean_depth / depth
        time_ms = overlapped_ms(
            ceil_div(tiles * splits, engine.slots) * job_ms, traffic_ms(product.problem.nbytes, device), 5
        )
        if splits > 1:
            time_ms += launch_ms(device) + traffic_ms(1.5 * splits * partial_bytes, device)
        options.append(
            (launch_ms(device) + time_ms, Tiling(engine.tile_rows, engine.tile_columns, splits, split_depth))
        )
    return min(options, key=lambda option: option[0])


def split_count(problem: Problem, workspace: Workspace, tiles: int, wanted: int, most_tiles: int) -> tuple[int, int]:
    """The number of splits, and the tiles in each. They exceed the workspace only to stay within `most_tiles`."""
    fitting = min(wanted, workspace.free_bytes // _partial_bytes(problem))
    split_tiles = even_size(tiles, min(ceil_div(tiles, max(fitting, 1)), most_tiles))
    return ceil_div(tiles, split_tiles), split_tiles


def _add_and_turn(problem: Problem, device: DeviceInfo, partials: Tensor, splits: int, stride: int) -> Launch | None:
    """For many filters whose partial sums have their channels last, and that have their own taps last."""
    result, taps = problem.result, math.prod(partials.spatial)
    is_dense = result.run(range(6)[::-1])[:2] == (result.size, 1) and result.offset % 4 == 0
    if not is_dense or problem.epilogue.parts or not partials.is_aligned([CHANNEL], 4) or not 1 < taps <= 64:
        return None
    group_size = min(256, device.max_group_size) // taps * taps
    if result.size < 4 * 256 * device.compute_units or not group_size:
        return None
    shape = [size // 4 if axis == CHANNEL else size for axis, size in enumerate(partials.shape)]
    return walking_launch(
        "add_and_turn.cl",
        problem,
        device,
        partials,
        shape,
        range(6),
        lanes=1,
        group_size=group_size,
        defines=dict(OUT_LANES=4, TAPS=taps),
        sizes=dict(SPLITS=splits, SPLIT_STRIDE=stride),
        reach=partials.offset + splits * stride,
    )


def add_splits(problem: Problem, device: DeviceInfo, partials: Tensor, splits: int, stride: int = 0) -> Launch:
    """The launch that gives the problem's result from `splits` copies of `partials`, adjacent or `stride` apart."""
    stride = stride or partials.size
    if splits > 1 and not device.is_cpu and (turning := _add_and_turn(problem, device, partials, splits, stride)):
        return turning
    order = (partials if splits > 1 else problem.result).order
    lanes = device.vector_width if device.is_cpu else 4 if partials.is_aligned(order[-1:], 4) else 1
    idle = 0 if device.is_cpu else 1024 * lanes * device.compute_units // partials.size
    sharers = next((count for count in _SHARERS if count <= min(idle, splits // 2, device.max_group_size)), 1)
    aligned = {"SOURCE_ALIGNED": partials, "OUT_ALIGNED": problem.result}
    return walking_launch(
        "add_splits.cl",
        problem,
        device,
        partials,
        partials.shape,
        order,
        lanes=lanes,
        sharers=sharers,
        defines={name: tensor.is_aligned(order[-1:], lanes) and not device.is_cpu for name, tensor in aligned.items()},
        sizes=dict(SPLITS=splits, SPLIT_STRIDE=stride * (splits > 1)),
        weights_only=problem.result.buffer == PACKED,
        reach=partials.offset + splits * stride,
    )


def in_splits(
    problem: Problem,
    device: DeviceInfo,
    workspace: Workspace,
    splits: int,
    order: Sequence[int],
    main: Callable[[Problem], list[Launch]],
) -> list[Launch]:
    """`main` on the problem; or, with several splits, on the first of its partial sums, whose axes lie in `order`."""
    if splits == 1:
        return main(problem)
    partials = workspace.take(sum_type(problem.dtype), problem.result.shape, order, copies=splits)
    rounds_weights = problem.direction is BACKWARD_WEIGHTS and problem.result.dtype.itemsize == 2
    adding = replace(add_splits(problem, device, partials, splits), only_rounds=rounds_weights)
    return [*main(problem.with_result(partials, Epilogue())), adding]
