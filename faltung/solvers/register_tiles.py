"""Direct convolution on a CPU, with a tile of sums in registers and vectors along the filters."""

import functools
import math
from dataclasses import replace

from faltung.kernels.macros import round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, Epilogue, Problem, Tensor
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, SPATIAL
from faltung.solvers import register_image, register_weights
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import packing_ms
from faltung.solvers.groups import can_merge_groups, with_merged_groups
from faltung.solvers.lines import FILTERS_LAST, UNCHANGED, lanes_of, spread_out, term_type, transform_filters
from faltung.solvers.product import WEIGHTS, as_one_row, product_of, spans
from faltung.solvers.requirements import at_least, at_most, kind_of_device
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import add_splits
from faltung.solvers.workspace import Workspace

SPACE = Space(slots=(4, 5, 6), vectors=(1, 2, 3, 4), run=(1, 2, 4), filters=(64, 128, 256)).where(
    "the sums fill the registers", lambda config: 12 <= config.slots * config.vectors * config.run <= 24
)


def _member_width(problem: Problem, device: DeviceInfo) -> int:
    """The channels of each group, if a vector can hold several whole groups, and else 0."""
    lanes, (groups, filters, channels) = lanes_of(problem, device), problem.w.shape[:3]
    is_whole = filters == channels > 1 and lanes % channels == 0 and groups * channels % lanes == 0
    return channels * (is_whole and can_merge_groups(problem) and channels < lanes and problem.dtype.itemsize < 8)


def _with_few_filters_as_image(problem: Problem) -> Problem:
    """With stride 1, x and dy can change places in a weight gradient, if the result is flipped and turned."""
    if problem.w.shape[ITEM] >= min(problem.w.shape[CHANNEL], 8) or max(problem.stride) > 1 or problem.epilogue.parts:
        return problem
    w = problem.w.swap(ITEM, CHANNEL)
    for axis in SPATIAL:
        w = w.take(axis, range(w.shape[axis])[::-1])
    padding = tuple(span - pad for span, pad in zip(spans(problem), problem.padding, strict=True))
    return replace(problem, x=problem.y, w=w, y=problem.x, padding=padding)


@functools.lru_cache(maxsize=512)
def tile_for(
    problem: Problem, device: DeviceInfo, config: Config, members: int = 0
) -> register_image.Tile | register_weights.Tile | None:
    if problem.direction is BACKWARD_WEIGHTS:
        return register_weights.tile_for(as_one_row(_with_few_filters_as_image(problem)), device, config)
    return register_image.tile_for(as_one_row(problem), device, config, members)


def space_for(problem: Problem, device: DeviceInfo, members: int = 0) -> Space:
    most = 12 if device.vector_width == 8 else 24  # of 16 registers, or of 32
    filters = (_with_few_filters_as_image(problem) if problem.direction is BACKWARD_WEIGHTS else problem).w.shape[
        CHANNEL if problem.direction is BACKWARD_DATA else ITEM
    ]

    def suits(config: Config) -> bool:
        if members:
            return tuple(config.values()) == (6, 1, 2, 64)
        is_needed = config.vectors * lanes_of(problem, device) <= round_up(filters, lanes_of(problem, device))
        return (
            config.slots * config.vectors * config.run <= most and is_needed and (config.filters == 64 or config.filters < 2 * filters)
        )

    space = SPACE.where("suits the device and the layer", suits)
    return space.where("a tile fits", lambda config: bool(tile_for(problem, device, config, members)))


def room_for_strips(
    problem: Problem, device: DeviceInfo, config: Config, shape: tuple[int, ...], workspace: Workspace
) -> Tensor:
    """For packed weights. Only the stride of the groups tells how they lie."""
    strip = config.vectors * lanes_of(problem, device)
    return spread_out(workspace, term_type(problem), shape, FILTERS_LAST, strip, packed=True)


def _merged(problem: Problem, device: DeviceInfo) -> tuple[Problem, int]:
    members = 0 if problem.direction is BACKWARD_WEIGHTS else _member_width(problem, device)
    return (with_merged_groups(problem, lanes_of(problem, device) // members), members) if members else (problem, 0)


def _packing(
    problem: Problem, device: DeviceInfo, config: Config, members: int, workspace: Workspace
) -> tuple[Tensor, list[Launch]]:
    w, lanes, launches = product_of(problem).tensors[WEIGHTS], lanes_of(problem, device), []
    if members:
        count, (groups, *_) = lanes // members, w.shape
        if not w.is_even((ITEM, GROUP)):  # a data gradient's filters are not, until they are copied
            source, w = w, workspace.take(term_type(problem), w.shape, range(6))
            launches.append(
                replace(add_splits(problem.with_result(w, Epilogue()), device, source, 1), weights_only=True)
            )
        step = w.run((ITEM, GROUP))[1]
        w = replace(w, shape=(groups // count, lanes, *w.shape[2:]), strides=(step * lanes, step, *w.strides[2:]))
    packed = room_for_strips(problem, device, config, w.shape, workspace)
    return packed, [*launches, transform_filters(problem, device, UNCHANGED, w, packed, config.vectors * lanes)]


class RegisterTiles(Solver):
    """Registers hold `slots` runs of `run` rows by `vectors`, and a job takes up to `filters`."""

    name, id, family = "register_tiles", 1015, Family.DIRECT
    requires = (
        kind_of_device(is_cpu=True),
        at_least("batch", lambda problem: problem.batch, 1),
        at_most("taps", lambda problem: math.prod(problem.filter_size), 400),
    )
    space = SPACE

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        merged, members = _merged(problem, device)
        return space_for(merged, device, members)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        merged, members = _merged(problem, device)
        tile = tile_for(merged, device, config, members)
        assert tile is not None
        is_packed = problem.direction is not BACKWARD_WEIGHTS
        return tile.time_ms + is_packed * packing_ms(8 * problem.w.size, device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        (merged, members), workspace = _merged(problem, device), Workspace(device)
        tile = tile_for(merged, device, config, members)
        assert tile is not None
        if isinstance(tile, register_weights.Tile):
            return workspace.plan(tile.launches(workspace))
        packed, launches = _packing(problem, device, config, members, workspace)
        return workspace.plan([*launches, tile.launch(packed)])
