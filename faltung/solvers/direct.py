"""Direct convolution from patches in local memory: depthwise layers, small groups and thin layers."""

import functools
import math
from dataclasses import asdict

from faltung.kernels.macros import ceil_div, launch, register_limit, round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_WEIGHTS, Problem
from faltung.problem.tensor import CHANNEL, ITEM, WIDTH
from faltung.solvers import rows
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import clocks_ms, launch_ms, overlapped_ms, traffic_ms, unit_flops_per_ms
from faltung.solvers.direct_tiles import Patch, Tile, tile_for, tiles_in_space
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, product_of
from faltung.solvers.requirements import at_least, at_most
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_SERIAL_SUM, in_splits, split_count
from faltung.solvers.workspace import Workspace

_MOST_SUMS = 64  # in a GPU's registers
_ROUND_CLOCKS = 3000
_ROW_END_CLOCKS = 20  # for a CPU to store part of a vector
_RESIDENT = {False: 4, True: 2}  # work-groups for each compute unit of a GPU and of a CPU


def _stores(tile: Tile) -> dict[str, int | str]:
    result, config, device = tile.product.problem.result, tile.config, tile.device
    if tile.to_weights:
        return {}
    is_last = result.channels_last
    axis, run = (CHANNEL, config.item_k) if is_last else (WIDTH, config.item_w)
    choices = [lanes for lanes in (16, 8, 4, 2) if run % lanes == 0]
    if not device.is_cpu:
        choices = [n for n in choices if n * result.dtype.itemsize <= 16 and result.is_aligned([axis], n)]
    return dict(
        RESULT_CHANNELS_LAST=is_last, OUT_LANES=max(choices, default=1), OUT_ALIGNED=bool(choices) and not device.is_cpu
    )


def _launch(problem: Problem, tile: Tile, groups: int, split_sizes: dict[str, int]) -> Launch:
    product, device, config = product_of(problem), tile.device, tile.config
    defines, sizes = rows.macros(product, device)
    defines |= {f"TILE_{axis.upper()}": getattr(tile, axis) for axis in "gkhw"} | _stores(tile)
    defines |= dict(ITEM_K=config.item_k, ITEM_W=config.item_w, SHARERS=tile.sharers, IS_CPU=device.is_cpu)
    defines |= dict(CORNER_H=product.reach(1).start, CORNER_W=tile.reach_w.start, SPAN_W=max(len(tile.reach_w), 1))
    defines["CHAINS"] = (
        min(ceil_div(4, config.item_k * product.phases[2]), problem.filter_size[2]) if device.is_cpu else 1
    )
    sums = config.item_k * (problem.filter_size[2] if tile.to_weights else config.item_w * product.phases[2])
    held = sums + product.steps[2] * config.item_w + len(tile.reach_w)
    defines |= register_limit(device, 1024 if held < 36 else 768 if held < 56 else 512)
    for name, patch in tile.patches.items():
        defines |= {f"{name}_{field}".upper(): value for field, value in asdict(patch).items()}
        tensor = product.tensors[name]
        sizes |= {f"{name.upper()}_LOWEST": tensor.span.start if device.is_cpu else tensor.offset}
        sizes |= {f"{name.upper()}_END": tensor.span.stop if device.is_cpu else 0}
    kernel = "direct_weights" if tile.to_weights else "direct"
    return launch(
        f"{kernel}.cl",
        kernel,
        problem,
        device,
        {name.upper(): product.tensors[name] for name in (IMAGE, FEATURES if tile.to_weights else WEIGHTS)},
        groups=groups,
        group_size=1 if device.is_cpu else round_up(tile.items, 32),
        defines=defines,
        sizes=sizes | split_sizes,
        reach=problem.result.offset + groups * tile.items * _MOST_SUMS * tile.to_weights,
    )


def _cpu_staging_clocks(patch: Patch, config: Config) -> float:
    if patch.channels_last:
        return 0.7 if patch.step == 1 and patch.channels % config.item_w == 0 else 1 + 6 / patch.lanes
    return (0.4 if patch.step <= 2 else 7) + 10 / patch.columns


def _clocks(tile: Tile) -> float:
    """For one round of staging and multiplying, in clocks of one lane."""
    product, config, device = tile.product, tile.config, tile.device
    _, high, taps = product.problem.filter_size
    held_rows = tile.g * tile.k // config.item_k * tile.c * tile.spots * high / product.phases[1]
    multiplying = config.item_k * config.item_w * taps
    other = config.item_k * (config.item_w if tile.to_weights else taps)
    staged = [(tile.g * p.channels * p.rows * p.columns, p) for p in tile.patches.values()]
    weights = 0 if tile.to_weights else tile.g * tile.k * tile.c * high * taps
    if device.is_cpu:
        lanes = 2 * device.vector_width  # of both units
        staging = sum(count * _cpu_staging_clocks(p, config) for count, p in staged)
        return (
            held_rows * max(1.2 * multiplying + 2 * lanes, (1.5 * taps + config.item_k) * lanes)
            + (staging + 2 * weights) * lanes
        )
    held = product.steps[2] * config.item_w + len(tile.reach_w)
    staging = sum(count * (3 + 3 * p.channels_last + 28 / p.lanes) for count, p in staged) + 12 * weights
    idle = round_up(tile.items, 32) / tile.items * max(1, 160 * tile.local_bytes / 46_000 / tile.items)
    waiting = 1.5 if high * taps == 1 or product.tensors[IMAGE].channels_last else 1  # for patches that serve briefly
    return (
        waiting
        * (1.6 if tile.to_weights else 1.25)
        * (held_rows * max(multiplying + (held + other) / 4 + 8, 4 * held + 2 * other) * idle + staging)
    )


def _storing_clocks(tile: Tile) -> float:
    result, lanes = tile.product.problem.result, int(_stores(tile).get("OUT_LANES", 1))
    if tile.device.is_cpu:
        row_ends = _ROW_END_CLOCKS / result.shape[WIDTH] * (result.shape[WIDTH] % lanes > 0)
        each = 1 + 4 / lanes if result.channels_last else 0.2 * (1 + 4 / lanes) + row_ends
        return result.size * 2 * tile.device.vector_width * each
    is_scattered = result.channels_last and result.shape[CHANNEL] > 1 and not tile.to_weights
    is_scattered |= tile.config.item_w * result.dtype.itemsize > 32 and not result.channels_last
    return result.size * (2 + 8 / lanes) * (6 if is_scattered else 1)


def _rounds(tile: Tile) -> int:
    problem = tile.product.problem
    deep = ceil_div(problem.filter_size[0], tile.product.phases[0])
    return tiles_in_space(tile) * math.prod(map(tile.count, "gkc")) * deep


@functools.lru_cache(maxsize=64)
def _space(space: Space, problem: Problem, device: DeviceInfo) -> Space:
    product, to_weights = product_of(problem), problem.direction is BACKWARD_WEIGHTS
    filters, taps = product.tensors[FEATURES].shape[CHANNEL], problem.filter_size[2]

    def suits(config: Config) -> bool:
        vectors = config.item_k * (taps if to_weights else product.phases[2])
        if device.is_cpu:
            has_room = vectors <= (12 if device.vector_width == 8 else 28) or config.item_k == 1
            fits = has_room and config.item_w == device.vector_width and config.size == 256
        else:
            sums = vectors * (1 if to_weights else config.item_w)
            fits = (
                sums <= _MOST_SUMS and config.size <= device.max_group_size and config.item_w * product.steps[2] <= 32
            )
        return fits and (
            filters == 3
            if config.item_k == 3
            else min(filters, 8) / 5 < config.item_k < 2 * filters or config.item_k == 1
        )

    return space.where("suits the device and the layer", suits).where(
        "a tile fits", lambda c: bool(tile_for(problem, device, c))
    )


class Direct(Solver):
    """An item sums `item_k` filters by `item_w` pixels, and a work-group has up to `size` items."""

    name, id, family = "direct", 1007, Family.DIRECT
    requires = (
        at_least("batch", lambda problem: problem.batch, 1),
        at_most("channels or filters in a group", lambda problem: min(problem.w.shape[ITEM : CHANNEL + 1]), 32),
        at_most("stride", lambda problem: max(problem.stride), 4),
        at_most("span of a filter row", lambda problem: (problem.filter_size[2] - 1) * problem.dilation[2] + 1, 64),
        at_most("terms", lambda p: 0 if p.direction is BACKWARD_WEIGHTS else p.terms, LONGEST_SERIAL_SUM),
    )
    space = Space(item_k=(1, 2, 3, 4, 8, 16), item_w=(4, 8, 16), size=(128, 256))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return _space(self.space, problem, device)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        tile = tile_for(problem, device, config)
        assert tile is not None
        units = min(device.compute_units, _rounds(tile) / (1 if device.is_cpu else 2))
        arithmetic = 2 * (_rounds(tile) * _clocks(tile) + _storing_clocks(tile)) / unit_flops_per_ms(device) / units
        if device.is_cpu and not tile.to_weights:  # the last jobs may leave cores idle
            jobs = tiles_in_space(tile) * tile.count("g") * tile.count("k")
            arithmetic *= round_up(jobs, int(units)) / jobs
        elif not tile.to_weights:  # each round of a work-group waits for memory
            arithmetic = max(arithmetic, clocks_ms(_ROUND_CLOCKS * tile.count("c"), device))
        return (1 + tile.to_weights) * launch_ms(device) + overlapped_ms(arithmetic, traffic_ms(problem.nbytes, device))

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        tile, workspace = tile_for(problem, device, config), Workspace(device)
        assert tile is not None
        tiles = tiles_in_space(tile)
        if not tile.to_weights:
            return Plan((_launch(problem, tile, tiles * tile.count("g") * tile.count("k"), {}),))
        blocks = problem.filter_size[0] * math.prod(map(tile.count, "gkc"))
        wanted = _RESIDENT[device.is_cpu] * device.compute_units * 2 // blocks
        terms = ceil_div(tile.spots, tile.sharers) * (1 if device.is_cpu else config.item_w)
        splits, split_tiles = split_count(problem, workspace, tiles, wanted, max(LONGEST_SERIAL_SUM // terms, 1))
        sizes = dict(SPLIT_TILES=split_tiles, SPLIT_STRIDE=problem.w.size * (splits > 1))
        launches = in_splits(
            problem,
            device,
            workspace,
            splits,
            problem.w.order,
            lambda part: [_launch(part, tile, blocks * splits, sizes)],
        )
        return workspace.plan(launches)
