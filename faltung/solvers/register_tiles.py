"""Direct convolution on a CPU, with a tile of sums in registers and vectors along the filters."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from faltung.kernels.macros import ceil_div
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_WEIGHTS, FLOAT64, Epilogue, Problem, Tensor
from faltung.problem.tensor import CHANNEL, GROUP, ITEM
from faltung.solvers import register_image, register_weights
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import packing_ms
from faltung.solvers.groups import can_merge_groups, with_merged_groups
from faltung.solvers.lines import FILTERS_LAST, UNCHANGED, lanes_of, spread_out, term_type, transform_filters
from faltung.solvers.product import WEIGHTS, as_one_row, product_of
from faltung.solvers.register_views import (
    with_channels_in_pairs,
    with_dense_pixels,
    with_few_filters_as_image,
    with_pixels_as_filters,
    without_stride,
)
from faltung.solvers.requirements import at_least, at_most, kind_of_device
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import add_splits
from faltung.solvers.workspace import Workspace

_PLAIN = Space(slots=(4, 5, 6), vectors=(1, 2, 3, 4), run=(1, 2, 4), filters=(64, 128, 256)).where(
    "the sums fill the registers", lambda config: 12 <= config.slots * config.vectors * config.run <= 24
)
_OF_MEMBERS = Space(slots=(1, 3, 7, 9), vectors=(1, 2, 3, 4), run=(1, 2, 4, 8), filters=(64,)).where(
    "the sums fit the registers", lambda config: 7 <= config.slots * config.vectors * config.run <= 24
)
_PLAIN |= Space(slots=(3,), vectors=(2,), run=(3,), filters=(64,))  # for three colours
SPACE = _PLAIN | _OF_MEMBERS
AnyTile = register_image.Tile | register_weights.Tile


def _member_width(problem: Problem, device: DeviceInfo) -> int:
    """The channels of each group, if a vector can hold several whole groups, and else 0."""
    lanes, (groups, filters, channels) = lanes_of(problem, device), problem.w.shape[:3]
    is_whole = filters == channels < lanes and lanes % channels == 0 and groups * channels % lanes == 0
    is_even = problem.direction is not BACKWARD_WEIGHTS or problem.writes_evenly((ITEM, GROUP))
    return channels * (is_whole and is_even and can_merge_groups(problem) and problem.dtype != FLOAT64)


def _side_by_side(w: Tensor, lanes: int) -> Tensor:
    """With the filters of neighbouring groups as those of one."""
    length, step, _ = w.run((ITEM, GROUP))
    return replace(w, shape=(length // lanes, lanes, *w.shape[2:]), strides=(step * lanes, step, *w.strides[2:]))


def _merged(problem: Problem, lanes: int, members: int) -> Problem:
    """With groups of that many lanes."""
    merged = with_merged_groups(problem, lanes // members)
    if problem.direction is not BACKWARD_WEIGHTS:
        return merged
    view = functools.partial(_side_by_side, lanes=lanes)
    return merged.with_result(view(problem.w), problem.epilogue.viewed(view))


def _tiles(problem: Problem, device: DeviceInfo, config: Config, members: int) -> Iterator[AnyTile]:
    if members:
        problem = _merged(problem, config.vectors * lanes_of(problem, device), members)
    if problem.direction is BACKWARD_WEIGHTS:
        return register_weights.tiles_for(as_one_row(with_few_filters_as_image(problem)), device, config, members)
    return register_image.tiles_for(as_one_row(problem), device, config, members)


@functools.lru_cache(maxsize=1024)
def tile_for(problem: Problem, device: DeviceInfo, config: Config, members: int = 0) -> AnyTile:
    return min(_tiles(problem, device, config, members), key=lambda tile: tile.time_ms)


@functools.lru_cache(maxsize=64)
def space_for(problem: Problem, device: DeviceInfo, members: int = 0) -> Space:
    most = 12 if device.vector_width == 8 else 24  # of 16 registers, or of 32
    lanes, to_weights = lanes_of(problem, device), problem.direction is BACKWARD_WEIGHTS
    filters = product_of(with_few_filters_as_image(problem) if to_weights else problem).tensors[WEIGHTS].shape[ITEM]

    def suits(config: Config) -> bool:
        sums = config.slots * config.vectors * config.run
        if members and to_weights:
            return (config.run, config.vectors) == (members, 1) and sums <= most
        if members:  # whose channels take as many registers again
            is_whole = problem.groups * members % (config.vectors * lanes) == 0
            return is_whole and sums <= (most if members == 1 else most // 2 + 2)
        is_needed = config.vectors <= ceil_div(filters, lanes) and (
            config.filters == 64 or config.filters < 2 * filters
        )
        is_needed &= config.run != 3 or (to_weights and problem.w.shape[CHANNEL] == 3)
        return is_needed and (sums > 16 or sums == 12 == most or filters <= 32 or to_weights) and sums <= most

    space = (_OF_MEMBERS if members else _PLAIN).where("suits the device and the layer", suits)
    return space.where("a tile fits", lambda config: any(_tiles(problem, device, config, members)))


def _packing(problem: Problem, device: DeviceInfo, tile: AnyTile, workspace: Workspace) -> tuple[Tensor, list[Launch]]:
    """Of the packed weights' strides, only that of the groups tells how they lie."""
    w, strip, launches = product_of(problem).tensors[WEIGHTS], tile.config.vectors * lanes_of(problem, device), []
    if tile.members and not w.is_even((ITEM, GROUP)):  # as a data gradient's filters are, until they are copied
        source, w = w, workspace.take(term_type(problem), w.shape, range(6))
        launches.append(add_splits(problem.with_result(w, Epilogue()), device, source, 1))
    w = _side_by_side(w, strip) if tile.members else w
    packed = spread_out(workspace, term_type(problem), w.shape, FILTERS_LAST, strip, packed=True)
    return packed, [*launches, transform_filters(problem, device, UNCHANGED, w, packed, strip)]


def _copying(problem: Problem, device: DeviceInfo, workspace: Workspace) -> list[Launch]:
    copy = with_dense_pixels(problem, device, workspace).x
    return [] if copy is problem.x else [add_splits(problem.with_result(copy, Epilogue()), device, problem.x, 1)]


@functools.lru_cache(maxsize=64)
def _seen(problem: Problem, device: DeviceInfo) -> tuple[Problem, int]:
    """The problem as its tiles see it, and its member width."""
    problem = with_dense_pixels(without_stride(problem), device, Workspace(device))
    if members := _member_width(problem, device):
        return problem, members
    return with_pixels_as_filters(with_channels_in_pairs(problem), device), 0


class RegisterTiles(Solver):
    """Registers hold `slots` runs of `run` rows by `vectors`, and a job takes up to `filters`."""

    name, id, family = "register_tiles", 1015, Family.DIRECT
    requires = (
        kind_of_device(is_cpu=True),
        at_least("batch", lambda problem: problem.batch, 1),
        at_most("taps", lambda problem: math.prod(problem.filter_size[1:]), 1024),
    )
    space = SPACE

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        seen, members = _seen(problem, device)
        return space_for(seen, device, members)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        seen, members = _seen(problem, device)
        tile = tile_for(seen, device, config, members)
        packs = isinstance(tile, register_image.Tile) and not tile.stages_strips
        return tile.time_ms + packs * packing_ms(8 * seen.w.size, device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        (seen, members), workspace = _seen(problem, device), Workspace(device)
        tile, launches = tile_for(seen, device, config, members), _copying(without_stride(problem), device, workspace)
        if isinstance(tile, register_weights.Tile):
            return workspace.plan(tile.launches(workspace))
        packed, packing = (seen.w, []) if tile.stages_strips else _packing(seen, device, tile, workspace)
        launches += [replace(launch, weights_only=seen.w.buffer == problem.w.buffer) for launch in packing]
        return workspace.plan([*launches, tile.launch(packed)])
