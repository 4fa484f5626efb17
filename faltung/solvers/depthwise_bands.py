"""Depthwise convolution with long filter rows, on tensor cores. kernels/depthwise_bands.cl explains the terms."""

import functools
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, even_size, launch, round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_WEIGHTS, BFLOAT16, FLOAT16, Problem, Tensor
from faltung.problem.tensor import WIDTH
from faltung.solvers import rows
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import clocks_ms, launch_ms, overlapped_ms, traffic_ms
from faltung.solvers.depthwise import DEPTHWISE, FLAT
from faltung.solvers.product import product_of, spans, without_data_gradient
from faltung.solvers.requirements import at_least, at_most, equals, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_TENSOR_SUM, in_splits
from faltung.solvers.workspace import Workspace

_MOST_SUMS, _MOST_WARPS, _LOCAL_BYTES = 100, 16, 48 * 1024


def _run(tensor: Tensor, most: int) -> int:
    return next((count for count in (8, 4, 2) if count <= most and tensor.is_aligned([WIDTH], count)), 1)


@dataclass(frozen=True)
class _Tile:
    problem: Problem
    device: DeviceInfo
    config: Config
    n: int
    h: int
    w: int

    @property
    def to_weights(self) -> bool:
        return self.problem.direction is BACKWARD_WEIGHTS

    @property
    def lead(self) -> int:
        return -self.problem.padding[2] % 16

    @property
    def band(self) -> int:
        return ceil_div(self.lead + spans(self.problem)[2] + 16, 16)

    @property
    def own_rows(self) -> int:
        return even_size(self.problem.filter_height, max(_MOST_SUMS // (8 * self.band), 1))

    @property
    def warps(self) -> int:
        owners = ceil_div(self.problem.filter_height, self.own_rows) if self.to_weights else 1
        return owners * ceil_div(4, owners)

    @property
    def staged_bytes(self) -> int:
        patch = self.n * (self.h + spans(self.problem)[1]) * (self.w + 16 * self.band - 8)
        return 2 * (patch + round_up(self.n * self.h, 16) * (self.w + 8) * self.to_weights)

    @property
    def local_bytes(self) -> int:
        if self.to_weights:
            return (
                max(self.staged_bytes, 1024 * self.warps * self.band) + 16 * self.problem.w.size // self.problem.groups
            )
        return self.staged_bytes + 64 * self.problem.filter_height * self.band + 256 * (self.config.spot_w + 8)

    @property
    def count(self) -> int:
        _, height, width = self.problem.y.spatial
        return ceil_div(self.problem.batch, self.n) * ceil_div(height, self.h) * ceil_div(width, self.w)

    @property
    def walkers(self) -> int:
        """The work-groups of a channel."""
        if not self.to_weights:
            return self.count
        wanted = max(self.config.waves * 16 // self.warps * self.device.compute_units // self.problem.groups, 1)
        longest = max(LONGEST_TENSOR_SUM * 16 // (self.n * self.h * self.w), 1)
        return ceil_div(self.count, min(ceil_div(self.count, wanted), longest))


@functools.lru_cache(maxsize=256)
def _tile_for(problem: Problem, device: DeviceInfo, config: Config) -> _Tile | None:
    """Grows while its patch fits, and there are tiles for every compute unit."""
    problem = without_data_gradient(problem)
    model = device.tiled_like and _tile_for(device.tiled_like, device.afresh, config)
    if model and (kept := replace(model, problem=problem)).local_bytes <= _LOCAL_BYTES:
        return kept
    extents = dict(zip("nhw", (problem.batch, *problem.y.spatial[1:]), strict=True))
    tile = _Tile(problem, device, config, 1, 1, config.spot_w)
    if tile.local_bytes > _LOCAL_BYTES or tile.warps > _MOST_WARPS:
        return None
    wishes = [("h", 16), ("w", 64), ("h", 32), ("h", 64), *(("n", 2**i) for i in range(1, 7)), ("w", 128), ("w", 256)]
    for axis, wish in wishes:
        larger = replace(tile, **{axis: even_size(extents[axis], wish, config.spot_w if axis == "w" else 1)})  # type: ignore[arg-type]
        is_small = tile.n * tile.h < 16 * config.blocks_m
        is_wanted = (
            larger.staged_bytes <= 1024 * config.kilobytes and larger.count * problem.groups >= device.compute_units
        )
        if larger.local_bytes <= _LOCAL_BYTES and (is_small or is_wanted):
            tile = larger
    return tile


def _launch(problem: Problem, tile: _Tile) -> Launch:
    defines, sizes = rows.macros(product_of(problem), tile.device)
    defines |= dict(TILE_N=tile.n, TILE_H=tile.h, TILE_W=tile.w, LEAD=tile.lead, OWN_ROWS=tile.own_rows)
    defines |= dict(SPOT_W=tile.config.spot_w, BLOCKS_M=tile.config.blocks_m, OUT_ALIGNED=True)
    defines |= dict(IMAGE_COPIED=_run(problem.x, 8), FEATURES_COPIED=_run(problem.y, 8))
    defines["OUT_LANES"] = 1 if tile.to_weights else _run(problem.y, 4)
    splits = tile.walkers if tile.to_weights else 1
    return launch(
        "depthwise_bands.cl",
        "depthwise_bands",
        problem,
        tile.device,
        {"IMAGE": problem.x, "FEATURES" if tile.to_weights else "WEIGHTS": problem.operands[1]},
        groups=problem.groups * tile.walkers,
        group_size=32 * tile.warps,
        defines=defines,
        sizes=sizes | dict(WALKERS=splits, SPLIT_STRIDE=problem.w.size * (splits > 1)),
        reach=problem.result.offset + splits * problem.result.size,
    )


class DepthwiseBands(Solver):
    """A patch takes up to `kilobytes`. A weight gradient has work-groups to fill the device about `waves` times."""

    name, id, family = "depthwise_bands", 1014, Family.DIRECT
    requires = (
        feature("ptx"),
        one_of("dtype", FLOAT16, BFLOAT16),
        one_of("result.dtype", FLOAT16, BFLOAT16, why="tensor cores truncate as they add"),
        *DEPTHWISE,
        equals("stride", (1, 1, 1)),
        *FLAT,
        at_least("taps in a row", lambda problem: problem.filter_width, 3),
        at_most("span of a filter", lambda problem: max(spans(problem)) + 1, 160),
    )
    space = Space(spot_w=(16, 32), blocks_m=(1, 2), kilobytes=(12, 20, 34), waves=(1, 2))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        fixed = "blocks_m" if problem.direction is BACKWARD_WEIGHTS else "waves"
        space = self.space.where("suits the direction", lambda config: config[fixed] == 1)
        return space.where("a tile fits", lambda config: bool(_tile_for(problem, device, config)))

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        tile = _tile_for(problem, device, config)
        assert tile is not None
        x, high, held = tile.problem.x, problem.filter_height, 16 * config.blocks_m
        spots = round_up(ceil_div(tile.n * tile.h, held) * tile.w // config.spot_w, 1 if tile.to_weights else 4)
        blocks = min(config.spot_w // 16 + tile.band - 1, ceil_div(x.shape[WIDTH], 16))
        products = min(blocks, tile.band) * config.spot_w / 8
        multiplying = spots * high * (config.blocks_m * max(4.5 * blocks, 2 * products) + 4)
        pieces = tile.staged_bytes / (64 * _run(x, 8)) * (1 if x.order[-1] == WIDTH else 8)
        clocks = multiplying + 3 * pieces + tile.n * tile.h * tile.w / 16 + 400 + 12 * high * tile.band
        working = ceil_div(tile.count * problem.groups, device.compute_units) * clocks_ms(0.85 * clocks, device)
        launches = 1 + (tile.to_weights and tile.walkers > 1)
        return launches * launch_ms(device) + overlapped_ms(working, traffic_ms(problem.nbytes, device))

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        tile, workspace = _tile_for(problem, device, config), Workspace(device)
        assert tile is not None
        splits = tile.walkers if tile.to_weights else 1
        return workspace.plan(
            in_splits(tile.problem, device, workspace, splits, problem.w.order, lambda part: [_launch(part, tile)])
        )
