"""Direct convolution on tensor cores, from patches in local memory: thin layers, small groups and narrow volumes."""

import functools
import math

from faltung.kernels.macros import launch, register_limit, round_up, wgmma_operands
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BFLOAT16, FLOAT16, Problem, Tensor
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, SPATIAL
from faltung.solvers import rows
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import launch_ms
from faltung.solvers.patch_mma_layers import layer_of
from faltung.solvers.patch_mma_tiles import Tile, tile_for
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, product_of
from faltung.solvers.requirements import at_least, at_most, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import in_splits
from faltung.solvers.workspace import Workspace

_UNROLLED_PRODUCTS = 160


def _loop(config: Config) -> str:
    return '_Pragma("unroll 2")' if config.wgmma == 2 else "ROLLED"


def _image_defines(tile: Tile, weights: Tensor) -> dict[str, int | str]:
    layer, stores, config = tile.layer, tile.stores, tile.config
    products = layer.pairs * layer.slides * config.run * (1 if config.wgmma else config.blocks)
    is_copied = layer.padded > 4 and weights.is_aligned([CHANNEL], 8)
    return dict(
        PAIR_LOOP="UNROLL" if products <= _UNROLLED_PRODUCTS else _loop(config),
        WEIGHTS_ARE_COPIED=is_copied,
        COLUMNS_FIRST=tile.n if weights.order[-1] == ITEM else 8 if is_copied else 2,
        RESULT_CHANNELS_LAST=layer.product.problem.result.channels_last,
        GATHERS_RESULTS=stores.elements > 0,
        TASK_LANES=stores.task_lanes,
        RESULT_ELEMENTS=max(stores.elements, 1),
        RESULT_ROW_PITCH=stores.row_pitch,
        RESULT_PLANE_PITCH=stores.plane_pitch,
        RESULT_DOWN=stores.down,
    )


def _launch(problem: Problem, tile: Tile) -> Launch:
    """A weight gradient writes the layer's own groups, and the other directions read them."""
    layer, product, device, config = tile.layer, tile.layer.product, tile.device, tile.config
    defines, sizes = rows.macros(product, device)
    defines |= {f"TILE_{axis.upper()}": size for axis, size in tile.size.items()}
    defines |= dict(
        RUN_W=config.run,
        BLOCKS_N=config.blocks,
        BUFFERS=config.buffers,
        WITH_WGMMA=config.wgmma > 0,
        LAGS=config.wgmma == 2,
    )
    defines |= dict(MERGED=layer.merged, TEAM_SIZE=tile.team_size, OUT_LANES=tile.stores.lanes, OUT_ALIGNED=True)
    defines |= register_limit(device, tile.team_size * config.teams)
    if config.wgmma:
        defines |= wgmma_operands(8 * config.blocks, problem.dtype, a_in_registers=True)
    for axis, taps, gap, reach in zip("DHW", layer.window, layer.gaps, product.reaches, strict=True):
        defines |= {f"WINDOW_{axis}": taps, f"GAP_{axis}": gap, f"CORNER_{axis}": reach.start}
    for name, patch in tile.patches.items():
        defines |= patch.defines(name)
    if layer.to_weights:
        kernel, other, splits = "patch_mma_weights", {"FEATURES": product.tensors[FEATURES]}, tile.groups
        defines |= dict(
            BLOCKS_M=tile.blocks_m, PAIR_WARPS=tile.pair_warps, SHARERS=tile.sharers, SPOT_LOOP=_loop(config)
        )
    else:
        kernel, other, splits = "patch_mma", {"WEIGHTS": product_of(problem).tensors[WEIGHTS]}, 1
        defines |= _image_defines(tile, other["WEIGHTS"])
    return launch(
        f"{kernel}.cl",
        kernel,
        problem if layer.to_weights else product.problem,
        device,
        {"IMAGE": product.tensors[IMAGE], **other},
        groups=tile.families * tile.groups,
        group_size=tile.team_size * tile.teams,
        defines=defines,
        sizes=sizes | dict(WALKERS=tile.groups * tile.teams, SPLIT_STRIDE=problem.result.size * (splits > 1)),
        reach=max(problem.result.offset + splits * problem.result.size, 4 * tile.tiles),
    )


@functools.lru_cache(maxsize=64)
def _space(space: Space, problem: Problem, device: DeviceInfo) -> Space:
    layer, width = layer_of(problem), layer_of(problem).product.grid[2]
    least_width = min(round_up(width, 2 * run) for run in (4, 7))

    def suits(config: Config) -> bool:
        if config.wgmma and ("wgmma" not in device.features or config.blocks < 4):
            return False
        if (
            not min(layer.columns.bit_length() - 4, 3)
            <= config.blocks.bit_length()
            <= (layer.columns + 7).bit_length() - 3
        ):
            return False
        if config.run > 2 and round_up(width, 2 * config.run) > 1.1 * least_width:
            return False
        if layer.to_weights:
            is_even = config.pairs == 1 or layer.pairs % config.pairs == 0
            return is_even and config.teams <= (1 if config.wgmma else 3) and config.run > 1
        is_wide = config.run * config.blocks >= 4 or layer.product.steps[2] > 1
        return config.pairs == 1 and config.teams > 1 and (config.run > 1 or config.blocks == 8) and is_wide

    return space.where("suits the layer", suits).where("a tile fits", lambda c: bool(tile_for(problem, device, c)))


class PatchMma(Solver):
    """A warp sums a `run` of pixels, or else `pairs` of strands, by `blocks` of columns. `teams` are resident.

    With `wgmma` of 2, a warp has two sets of fragments, and loads one while the other is multiplied.
    """

    name, id, family, revision = "patch_mma", 1008, Family.DIRECT, 2
    requires = (
        feature("ptx"),
        one_of("dtype", FLOAT16, BFLOAT16),
        one_of("result.dtype", FLOAT16, BFLOAT16, why="tensor cores truncate as they add"),
        at_least("batch", lambda problem: problem.batch, 1),
        at_most("channels or filters in a group", lambda problem: min(problem.w.shape[ITEM : CHANNEL + 1]), 64),
        at_least("channels or filters in a group", lambda problem: max(problem.w.shape[ITEM : CHANNEL + 1]), 2),
        at_most("stride", lambda problem: max(problem.stride), 8),
    )
    space = Space(
        run=(1, 2, 4, 7), pairs=(1, 2, 3), blocks=(1, 2, 4, 8), teams=(1, 2, 3, 4, 6), buffers=(1, 2), wgmma=(0, 1, 2)
    )

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return _space(self.space, problem, device)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        tile = tile_for(problem, device, config)
        assert tile is not None
        only_turns = math.prod(problem.filter_size) == 1 and not problem.x.channels_last  # and reuses no patch
        slowing = (2.4 if tile.layer.to_weights else 1.4) if only_turns else 1
        return (1 + tile.layer.to_weights) * launch_ms(device) + slowing * tile.time_ms

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        tile, workspace = tile_for(problem, device, config), Workspace(device)
        assert tile is not None
        splits, order = tile.groups if tile.layer.to_weights else 1, (GROUP, ITEM, *SPATIAL, CHANNEL)
        return workspace.plan(in_splits(problem, device, workspace, splits, order, lambda part: [_launch(part, tile)]))
