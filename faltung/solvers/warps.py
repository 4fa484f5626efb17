"""The implicit GEMM on tensor cores for small problems and very few channels. kernels/product_warps.cl explains it."""

import functools

from faltung.kernels.macros import ceil_div, even_size, register_limit
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import Problem
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import clocks_ms
from faltung.solvers.implicit_gemm import placed_launch
from faltung.solvers.mma import FOR_WARPS, longest_sum
from faltung.solvers.product import IMAGE, PIXEL, WEIGHTS, Product, Tiling, as_one_row, product_of
from faltung.solvers.requirements import at_most
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import Engine, in_splits, schedule
from faltung.solvers.tensor_maps import pitch_of
from faltung.solvers.wgmma import warp_stores
from faltung.solvers.workspace import Workspace

_FEWEST_WARPS, _LOCAL_BYTES = 4, 48 * 1024  # in a work-group
_LATENCY = 900  # of a round of loads, in clocks


@functools.lru_cache(maxsize=64)
def _product(problem: Problem) -> Product:
    """In one row, finding a pixel takes no division."""
    return product_of(as_one_row(problem))


def _is_whole(product: Product, name: str) -> bool:
    return product.is_aligned(name, product.roles[2], pitch_of(product.problem.dtype))


def _in_rows(product: Product, name: str) -> bool:
    return name == IMAGE and product.roles[2] == PIXEL and product.grid[2] % pitch_of(product.problem.dtype) == 0


def _warps(config: Config) -> int:
    return max(config.sharers, _FEWEST_WARPS)


def _ahead(product: Product, config: Config) -> int:
    """The slices that a warp loads at once."""
    if not all(_is_whole(product, name) for name, _ in product.operands.values()):
        return 1
    spare = min(2048 // _warps(config), 232) - config.rows * config.columns // 32 - 48
    most = max(2 * spare // (config.rows + config.columns), 1)
    slices = ceil_div(product.extents[2], 4 * pitch_of(product.problem.dtype) * config.sharers)
    return most if product.result == WEIGHTS else even_size(slices, most)


def _work_items(product: Product, config: Config) -> int:
    """Those that a multiprocessor is to have registers for."""
    if _ahead(product, config) > 1 or config.rows * config.columns > 1024:
        return 32 * _warps(config)
    is_light = config.columns == 16 and all(_is_whole(product, name) for name, _ in product.operands.values())
    return 512 if not is_light else 768 if config.rows == 64 else 1280


def _slice_clocks(product: Product, config: Config) -> float:
    """That one warp's slice takes of a multiprocessor."""
    clocks, chunk = config.rows * config.columns / 64.0, pitch_of(product.problem.dtype)
    for (name, _), tile in zip(product.operands.values(), (config.rows, config.columns), strict=True):
        if _is_whole(product, name):
            clocks += 1.7 * tile + 8
        else:
            is_near = name == IMAGE and not product.channels_last and max(product.steps) == 1
            clocks += chunk * (tile * (0.45 if is_near else 0.8) + 8 * (not _in_rows(product, name)))
    return clocks


def _schedule(product: Product, device: DeviceInfo, config: Config) -> tuple[float, Tiling]:
    depth, busy = 4 * pitch_of(product.problem.dtype), _slice_clocks(product, config)
    tiles = product.jobs(Tiling(config.rows, config.columns, 1, 1))
    resident = max(16 // config.sharers, 1)
    if product.result != WEIGHTS:
        resident = min(max(ceil_div(tiles, device.compute_units), _warps(config) // config.sharers), resident)
    slice_ms = clocks_ms(resident * busy + _LATENCY / (config.sharers * _ahead(product, config)), device)
    storing = (
        config.rows * config.columns * (resident * (0.04 if product.stores_aligned(8) else 0.12) + config.sharers / 20)
    )
    engine = Engine(
        config.rows,
        config.columns,
        depth * config.sharers,
        slice_ms / depth,
        clocks_ms(storing, device),
        resident * device.compute_units,
        longest_sum(product.problem),
    )
    return schedule(product, engine, device, device.workspace_limit)


def _launch(product: Product, device: DeviceInfo, config: Config, tiling: Tiling) -> Launch:
    defines, ahead, warps = warp_stores(product), _ahead(product, config), _warps(config)
    defines |= register_limit(device, _work_items(product, config))
    defines |= dict(TILE_ROWS=config.rows, TILE_COLUMNS=config.columns, SHARERS=config.sharers, AHEAD=ahead)
    for operand, (name, _) in product.operands.items():
        defines |= {f"{operand}_WHOLE": _is_whole(product, name), f"{operand}_IN_ROWS": _in_rows(product, name)}
    sizes = dict(JOBS=product.jobs(tiling))
    return placed_launch("product_warps", product, device, tiling, 32 * warps, defines, sizes, warps // config.sharers)


class Warps(Solver):
    """A warp sums `rows` by `columns`, and `sharers` warps share out the terms."""

    name, id, family = "implicit_gemm_warps", 1016, Family.IMPLICIT_GEMM
    requires = (
        *FOR_WARPS,
        at_most(
            "products beyond 32 filters or taps",
            lambda problem: problem.flops // 2 * (min(product_of(problem).extents) > 32),
            2**30,
            why="tiles that work-groups share are faster",
        ),
    )
    space = Space(rows=(16, 32, 64), columns=(16, 32, 64), sharers=(1, 4, 8, 16)).where(
        "the shares fit local memory", lambda c: 4 * c.rows * c.columns * max(c.sharers - 1, 4) <= _LOCAL_BYTES
    )

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        columns = _product(problem).extents[1]
        return self.space.where("16 columns if that is all", lambda config: (config.columns == 16) == (columns <= 16))

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        return _schedule(_product(problem), device, config)[0]

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        problem, workspace = _product(problem).problem, Workspace(device)
        _, tiling = _schedule(product_of(problem), device, config)
        return workspace.plan(
            in_splits(
                problem,
                device,
                workspace,
                tiling.splits,
                problem.result.order,
                lambda part: [_launch(product_of(part), device, config, tiling)],
            )
        )
