"""The portable implicit GEMM, which takes every problem and needs no workspace."""

import functools
from collections.abc import Mapping

from faltung.kernels.macros import ceil_div, even_size, launch, round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import Problem
from faltung.problem.dtypes import sum_type
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import unit_flops_per_ms
from faltung.solvers.product import IMAGE, OF_THE_FILTER, Product, Tiling, product_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_SERIAL_SUM, Engine, in_splits, schedule
from faltung.solvers.workspace import Workspace

_LONGEST_SUM = 2**26  # in two levels
_BLOCK_DEPTH = 2**12
_STRIP_ROWS = 6


def placed_launch(
    kernel: str,
    product: Product,
    device: DeviceInfo,
    tiling: Tiling,
    group_size: int,
    defines: Mapping[str, int | str],
    sizes: Mapping[str, int],
    jobs_in_group: int = 1,
) -> Launch:
    """For a kernel that uses places.h."""
    places: dict[str, int | str] = {
        f"BORDER_{axis}": border for axis, border in zip("DHW", product.borders, strict=True)
    }
    for name, (tensor, _) in product.operands.items():
        places[f"{name}_TENSOR"] = tensor
        places[f"{name}_BORDERED"] = tensor == IMAGE and any(product.borders)
        places[f"{name}_ALONG_DEPTH"] = product.fastest(tensor) == product.roles[2]
    return launch(
        f"{kernel}.cl",
        kernel,
        product.problem,
        device,
        {name: product.tensors[tensor] for name, (tensor, _) in product.operands.items()},
        groups=ceil_div(product.jobs(tiling), jobs_in_group),
        group_size=group_size,
        defines={**product.defines(), **places, **defines},
        sizes={**product.sizes(tiling), **sizes},
        reach=product.largest_index(tiling),
        compiled_in=OF_THE_FILTER if "ptx" in device.features else (),
    )


def _group_size(config: Config) -> int:
    return config.rows * config.columns // (config.item_rows * config.item_columns)


class _Tiles:
    """The main loop for GPUs."""

    space = (
        Space(rows=(16, 32, 64, 128), columns=(16, 32, 64, 128), depth=(8, 16), item_rows=(4, 8), item_columns=(4, 8))
        .where("64 to 256 work-items", lambda config: 64 <= _group_size(config) <= 256)
        .where("blocks are square, or wide", lambda config: config.item_rows <= config.item_columns)
        .where("only large blocks take short slices", lambda config: config.depth == 16 or config.item_rows == 8)
    )

    @staticmethod
    def fits(config: Config, device: DeviceInfo, itemsize: int) -> bool:
        local_bytes = 2 * config.depth * (config.rows + config.columns + 8) * itemsize + 8192
        return local_bytes <= device.local_bytes and _group_size(config) <= device.max_group_size

    @staticmethod
    def engine(product: Product, device: DeviceInfo, config: Config) -> Engine:
        sums, size = config.item_rows * config.item_columns, _group_size(config)
        resident = max({16: 768, 32: 512, 64: 384}[sums] // size, 1)
        lane_clocks = config.rows * config.columns * (1.3 + 10 / sums) + 12 * (config.rows + config.columns)
        term_ms = resident * 2 * lane_clocks / unit_flops_per_ms(device)
        slots = resident * device.compute_units
        return Engine(config.rows, config.columns, config.depth, term_ms, 24 * term_ms, slots, _LONGEST_SUM)

    @staticmethod
    def launch(product: Product, device: DeviceInfo, config: Config, tiling: Tiling) -> Launch:
        aligned = product.stores_aligned(4)
        defines = {f"TILE_{name.upper()}": config[name] for name in ("rows", "columns", "depth")}
        defines |= dict(ITEM_ROWS=config.item_rows, ITEM_COLUMNS=config.item_columns)
        defines |= dict(OUT_LANES=4 if aligned else 1, OUT_ALIGNED=aligned)
        defines |= dict(LONG_SUMS=tiling.split_depth > LONGEST_SERIAL_SUM, BLOCK_DEPTH=_BLOCK_DEPTH)
        for name, (tensor, _) in product.operands.items():
            defines[f"{name}_LANES"] = 4 if product.is_aligned(tensor, product.fastest(tensor), 4) else 1
        return placed_launch("product_tiles", product, device, tiling, _group_size(config), defines, {})


class _Panels:
    """The main loop for CPUs."""

    space = Space(rows=(48, 96, 192), columns=(64, 128, 256), depth=(32, 128), vectors=(1, 2, 4)).where(
        "short panels are for small caches",
        lambda config: config.depth == 128 or config.rows * config.columns == 48 * 64,
    )

    @staticmethod
    def fits(config: Config, device: DeviceInfo, itemsize: int) -> bool:
        strip_columns = config.vectors * device.vector_width
        elements = config.rows * (config.depth + config.columns) + (config.depth + 1) * strip_columns
        registers = 16 if device.vector_width == 8 else 32
        return elements * itemsize + 512 <= device.local_bytes and (_STRIP_ROWS + 1) * config.vectors < registers

    @staticmethod
    def engine(product: Product, device: DeviceInfo, config: Config) -> Engine:
        (all_rows, all_columns, _), lanes = product.extents, device.vector_width
        columns = even_size(all_columns, config.columns, config.vectors * lanes)
        others = product.parts * ceil_div(all_columns, columns)
        row_tiles = round_up(ceil_div(all_rows, config.rows) * others, device.compute_units) // others
        rows = even_size(all_rows, min(config.rows, ceil_div(all_rows, row_tiles)), _STRIP_ROWS)
        multiplying = rows * columns * max(1.05, 1.6 / config.vectors) * (1 + 12 / config.depth)
        term_ms = 2 * (multiplying + 16 * (rows + 1.5 * columns) + 2000) / unit_flops_per_ms(device)
        return Engine(rows, columns, config.depth, term_ms, 16 * term_ms, device.compute_units, _LONGEST_SUM)

    @staticmethod
    def launch(product: Product, device: DeviceInfo, config: Config, tiling: Tiling) -> Launch:
        defines = dict(PANEL_ROWS=config.rows, PANEL_COLUMNS=config.columns, TILE_DEPTH=config.depth)
        defines |= dict(STRIP_ROWS=_STRIP_ROWS, STRIP_VECTORS=config.vectors, OUT_LANES=device.vector_width)
        sizes = dict(TILE_ROWS=tiling.rows, TILE_COLUMNS=tiling.columns)
        for name, (tensor, _) in product.operands.items():
            span = product.tensors[tensor].span
            sizes |= {f"{name}_LOWEST": span.start, f"{name}_END": span.stop}
        return placed_launch("product_panels", product, device, tiling, 1, defines, sizes)


GEMM_SPACE = _Tiles.space | _Panels.space


def _main_loop(device: DeviceInfo) -> type[_Panels | _Tiles]:
    return _Panels if device.is_cpu else _Tiles


@functools.lru_cache(maxsize=64)
def _space(device: DeviceInfo, itemsize: int) -> Space:
    loop = _main_loop(device)
    return loop.space.where("fits the device", lambda config: loop.fits(config, device, itemsize))


def gemm_space(problem: Problem, device: DeviceInfo) -> Space:
    return _space(device, sum_type(problem.dtype).itemsize)


def gemm_ms(problem: Problem, device: DeviceInfo, config: Config) -> float:
    product = product_of(problem)
    return schedule(product, _main_loop(device).engine(product, device, config), device, device.workspace_limit)[0]


def gemm_launches(problem: Problem, device: DeviceInfo, config: Config, workspace: Workspace) -> list[Launch]:
    """The launches for any problem. The room that they take in the workspace is free again after them."""
    loop, product, used = _main_loop(device), product_of(problem), workspace.used
    _, tiling = schedule(product, loop.engine(product, device, config), device, workspace.free_bytes)
    launches = in_splits(
        problem,
        device,
        workspace,
        tiling.splits,
        problem.result.order,
        lambda part: [loop.launch(product_of(part), device, config, tiling)],
    )
    workspace.used = used
    return launches


class ImplicitGemm(Solver):
    """Gathers the patches of the image as it multiplies them."""

    name, id, family = "implicit_gemm", 1004, Family.IMPLICIT_GEMM
    space = GEMM_SPACE

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return gemm_space(problem, device)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        return gemm_ms(problem, device, config)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        workspace = Workspace(device)
        return workspace.plan(gemm_launches(problem, device, config, workspace))
