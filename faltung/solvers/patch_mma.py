"""Direct convolution on tensor cores, from patches in local memory: thin layers, small groups and narrow volumes."""

import functools
import math
from dataclasses import asdict

from faltung.kernels.macros import ceil_div, launch, register_limit
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BFLOAT16, FLOAT16, Problem
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, SPATIAL
from faltung.solvers import rows
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import launch_ms, overlapped_ms, traffic_ms
from faltung.solvers.fragments import Tile, layer_of, tile_for
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, product_of
from faltung.solvers.requirements import at_least, at_most, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_TENSOR_SUM, in_splits
from faltung.solvers.workspace import Workspace

_UNIT_BYTES, _UNIT_REGISTERS = 227 * 1024, 2**16  # of a multiprocessor on Hopper
_MOST_BLOCKS = {False: 16, True: 28}  # of sums in a warp, by whether they are of a weight gradient


def _resident(tile: Tile) -> int:
    registers = 48 + 5 * tile.blocks_m * tile.config.blocks_n
    return max(min(_UNIT_BYTES // (tile.local_bytes + 1024), _UNIT_REGISTERS // (32 * tile.warps * registers), 6), 1)


def _walkers(tile: Tile, device: DeviceInfo) -> int:
    rounds = ceil_div(tile.tiles, max(_resident(tile) * device.compute_units // tile.families, 1))
    if tile.layer.to_weights:
        rounds = min(rounds, max(LONGEST_TENSOR_SUM * tile.sharers // (tile.d * tile.h * tile.w), 1))
    return ceil_div(tile.tiles, rounds)


def _launch(problem: Problem, device: DeviceInfo, tile: Tile, walkers: int) -> Launch:
    """A weight gradient writes the layer's own groups, and the other directions read them."""
    layer, product, stores = tile.layer, tile.layer.product, tile.stores
    defines, sizes = rows.macros(product, device)
    defines |= {f"TILE_{axis.upper()}": getattr(tile, axis) for axis in "gndhw"}
    defines |= dict(BLOCKS_M=tile.blocks_m, BLOCKS_N=tile.config.blocks_n, SHARERS=tile.sharers, MERGED=layer.merged)
    defines |= dict(OUT_LANES=stores.lanes, OUT_ALIGNED=True, RESULT_CHANNELS_LAST=product.problem.result.channels_last)
    defines |= dict(GATHERS_RESULTS=stores.gathers, TASK_LANES=stores.task_lanes)
    defines |= dict(RESULT_ROW_PITCH=stores.row_pitch, RESULT_PLANE_PITCH=stores.plane_pitch)
    defines |= register_limit(device, 32 * tile.warps * _resident(tile))
    for i, axis in enumerate("DHW"):
        defines |= {
            f"WINDOW_{axis}": layer.window[i],
            f"GAP_{axis}": layer.gaps[i],
            f"CORNER_{axis}": product.reaches[i].start,
        }
    for name, patch in tile.patches.items():
        defines |= {f"{name}_{field}".upper(): value for field, value in asdict(patch).items()}
    splits = walkers * tile.sharers if layer.to_weights else 1
    other = (
        {"FEATURES": product.tensors[FEATURES]}
        if layer.to_weights
        else {"WEIGHTS": product_of(problem).tensors[WEIGHTS]}
    )
    kernel = "patch_mma_weights" if layer.to_weights else "patch_mma"
    return launch(
        f"{kernel}.cl",
        kernel,
        problem if layer.to_weights else product.problem,
        device,
        {"IMAGE": product.tensors[IMAGE], **other},
        groups=tile.families * walkers,
        group_size=32 * tile.warps,
        defines=defines,
        sizes=sizes | dict(WALKERS=walkers, SPLIT_STRIDE=problem.result.size * (splits > 1)),
        reach=problem.result.offset + splits * problem.result.size,
    )


def _tile_clocks(tile: Tile) -> float:
    """Of a multiprocessor that has other work-groups to fill its waits."""
    layer, m, n = tile.layer, tile.blocks_m, tile.config.blocks_n
    steps = tile.tasks * (tile.d * tile.h * tile.w // 16 if layer.to_weights else layer.unit_pairs)
    multiplying = steps * max(1.7 * m * n, 4 * m + 2 * n + 1) * max(1, math.sqrt(16 / (tile.warps * _resident(tile))))
    pieces = [(p.depth * p.rows * p.columns * tile.g * ceil_div(p.padded, 8), p) for p in tile.patches.values()]
    staging = sum(count * (0.35 if patch.is_aligned else 0.5 + min(layer.channels, 8) / 14) for count, patch in pieces)
    stores, results = tile.stores, tile.g * min(tile.n, layer.columns) * tile.d * tile.h * tile.w / 32
    splits_sectors = not layer.product.problem.result.channels_last and tile.w * layer.product.phases[2] % 16
    gathering = (
        3 / stores.task_lanes + 7 / stores.lanes + (12 / tile.w if splits_sectors and tile.count("w") > 1 else 0) * 8
    )
    storing = (
        0 if layer.to_weights else results * (0.5 + (gathering if stores.gathers else 1.5 if stores.lanes >= 4 else 50))
    )
    return multiplying + staging + storing + 2500 / _resident(tile)


@functools.lru_cache(maxsize=64)
def _space(space: Space, problem: Problem, device: DeviceInfo) -> Space:
    layer = layer_of(problem)

    def suits(config: Config) -> bool:
        has_room = config.blocks_m * config.blocks_n <= _MOST_BLOCKS[layer.to_weights]
        is_shaped = config.blocks_m >= 3 if layer.to_weights else config.blocks_m in (1, 2, 4)
        can_have = config.kilobytes < 100 or "wgmma" in device.features
        return (
            has_room
            and is_shaped
            and can_have
            and layer.columns.bit_length() - 7 <= config.blocks_n < layer.columns / 4 + 1.1
        )

    tiles = {config: tile_for(problem, device, config) for config in space.where("suits the layer", suits)}
    distinct = {(t.g, t.n, t.d, t.h, t.w, t.blocks_m, c.blocks_n): c for c, t in reversed(tiles.items()) if t}
    return space.where("gives a tile of its own", set(distinct.values()).__contains__)


class PatchMma(Solver):
    """A warp sums `blocks_m` by `blocks_n` blocks of 16 x 8, and a work-group takes up to `kilobytes`."""

    name, id, family = "patch_mma", 1008, Family.DIRECT
    requires = (
        feature("ptx"),
        one_of("dtype", FLOAT16, BFLOAT16),
        one_of("result.dtype", FLOAT16, BFLOAT16, why="tensor cores truncate as they add"),
        at_least("batch", lambda problem: problem.batch, 1),
        at_most("channels or filters in a group", lambda problem: min(problem.w.shape[ITEM : CHANNEL + 1]), 64),
        at_least("channels or filters in a group", lambda problem: max(problem.w.shape[ITEM : CHANNEL + 1]), 2),
        at_most("stride", lambda problem: max(problem.stride), 8),
    )
    space = Space(blocks_m=(1, 2, 3, 4, 7, 14), blocks_n=(1, 2, 4, 8), kilobytes=(36, 55, 74, 112, 160))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return _space(self.space, problem, device)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        tile = tile_for(problem, device, config)
        assert tile is not None
        walkers, layer = _walkers(tile, device), tile.layer
        groups_each = ceil_div(walkers * tile.families, device.compute_units)
        weights = tile.g * tile.n * layer.unit_pairs * 16 * tile.sharers  # staged, or written
        working = (
            groups_each * (ceil_div(tile.tiles, walkers) * _tile_clocks(tile) + 0.5 * weights) * 1e-3 / device.clock_mhz
        )
        overlap = 1.2 + _resident(tile) / 3
        moving = traffic_ms(problem.nbytes, device)
        return (1 + layer.to_weights) * launch_ms(device) + overlapped_ms(working, moving, overlap)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        tile, workspace = tile_for(problem, device, config), Workspace(device)
        assert tile is not None
        walkers = _walkers(tile, device)
        splits = walkers * tile.sharers if tile.layer.to_weights else 1
        order = (GROUP, ITEM, *SPATIAL, CHANNEL)
        return workspace.plan(
            in_splits(problem, device, workspace, splits, order, lambda part: [_launch(part, device, tile, walkers)])
        )
