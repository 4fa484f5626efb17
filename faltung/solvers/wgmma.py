"""The implicit GEMM on Hopper's tensor cores."""

import functools
from copy import copy
from dataclasses import dataclass

from faltung.kernels.macros import launch, wgmma_operands
from faltung.plans import DeviceInfo, Launch, Plan, TensorMaps
from faltung.problem import BFLOAT16, FLOAT16, FLOAT32, Problem, Tensor
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, SPATIAL
from faltung.solvers import tensor_maps
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import launch_ms, traffic_ms
from faltung.solvers.product import FILTER, IMAGE, WEIGHTS, Product, Tiling
from faltung.solvers.requirements import Refusal, at_least, at_most, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import Engine, in_splits, schedule
from faltung.solvers.tensor_maps import LINE
from faltung.solvers.workspace import Workspace

_LOCAL_BYTES, _MAX_STAGES, _MAX_BOX = 226 * 1024, 8, 256
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # of the producer and of each consumer, by the number of consumers
_MOST_SUMS = {1: 128, 2: 192, 3: 128}  # in one thread
_LONGEST_SUM = 2**14  # on tensor cores, for a 16-bit result
_FLUSH_STEPS = 512 // LINE  # the same for a float32 result


def _sums(config: Config) -> int:
    return config.rows * config.columns // (128 * config.consumers)


def _flushes(problem: Problem) -> bool:
    return problem.result.dtype == FLOAT32


@dataclass(frozen=True)
class _Packing:
    """The product on operands that the copy engine can reach, and the copies that make them so."""

    product: Product
    copies: tuple[tuple[Tensor, Tensor], ...]  # source and target
    workspace: Workspace


@functools.lru_cache(maxsize=64)
def _packing(problem: Problem, device: DeviceInfo) -> _Packing:
    product, workspace, copies = Product(problem, LINE), Workspace(device), []
    for name, _ in product.operands.values():
        view = product.tensors[name]
        if not tensor_maps.is_mappable(name, view):
            copies.append((view, tensor_maps.packed_like(name, view, workspace)))
            product = product.with_tensor(name, copies[-1][1])
    return _Packing(product, tuple(copies), workspace)


def _patches_can_be_gathered(problem: Problem, _: DeviceInfo) -> Refusal | None:
    return tensor_maps.patch_refusal(Product(problem, LINE))


def _groups_are_whole_lines(problem: Problem, _: DeviceInfo) -> Refusal | None:
    product = Product(problem, LINE)
    channels, multiple = product.tensors[IMAGE].shape[CHANNEL], 8 if product.result == WEIGHTS else LINE
    if problem.groups == 1 or channels % multiple == 0:
        return None
    return Refusal(
        "channels in a group", f"a multiple of {multiple}", channels, "a copy must not take in the next group"
    )


def _schedule(packing: _Packing, device: DeviceInfo, config: Config) -> tuple[float, Tiling]:
    product, clock_ms = packing.product, 1e-3 / device.clock_mhz
    multiplying = config.rows * config.columns / 2048 * (1.2 if config.consumers == 1 else 1.1)
    reading = config.rows / 64 * (64 + config.columns) / 64  # operands from local memory
    copying = (config.rows + config.columns) / 24
    storing = 1200 + config.rows * config.columns / (12 if product.stores_aligned(8) else 4)
    longest = 2**26 if _flushes(product.problem) else _LONGEST_SUM
    term_ms, job_ms = max(multiplying, reading, copying, 4) * clock_ms, storing * clock_ms
    engine = Engine(config.rows, config.columns, LINE, term_ms, job_ms, device.compute_units, longest)
    return schedule(product, engine, device, packing.workspace.free_bytes)


def _stores(product: Product) -> dict[str, int | str]:
    """Threads hold runs of 8 columns, and store them in the largest pieces that lie evenly in the result."""
    problem = product.problem
    aligned = next((lanes for lanes in (8, 4, 2) if product.stores_aligned(lanes)), 0)
    lanes = aligned or (8 if product.roles[1] == FILTER or product.result == WEIGHTS else 1)
    plain = problem.result.dtype.itemsize == 2 and not problem.epilogue.parts
    return dict(OUT_LANES=lanes, OUT_ALIGNED=bool(aligned), ROUND_FIRST=plain and aligned == 8)


def _launch(product: Product, device: DeviceInfo, config: Config, tiling: Tiling, flushes: bool) -> Launch:
    stages = min(_LOCAL_BYTES // ((config.rows + config.columns) * 2 * LINE + 16), _MAX_STAGES)
    # One instruction must fit the registers that a thread has at entry, which are 128 with three consumers.
    halved = config.consumers == 3 and config.columns > 192
    defines = product.defines() | wgmma_operands(config.columns // (2 if halved else 1)) | _stores(product)
    defines |= dict(TILE_ROWS=config.rows, TILE_COLUMNS=config.columns, CONSUMERS=config.consumers, STAGES=stages)
    defines |= dict(MAP_RANK=tensor_maps.map_rank(product), FLUSH_STEPS=_FLUSH_STEPS if flushes else 0)
    if config.consumers in _REGISTERS:
        defines |= dict(zip(("PRODUCER_REGISTERS", "CONSUMER_REGISTERS"), _REGISTERS[config.consumers], strict=True))
    recipes = []
    for (operand, (name, _)), tile in zip(product.operands.items(), (config.rows, config.columns), strict=True):
        defines[f"{operand}_TENSOR"] = name
        defines[f"{operand}_ALONG_DEPTH"] = tensor_maps.lines_run_along_depth(product, name)
        recipes.append(tensor_maps.tensor_map(product, name, tile))
    jobs = product.jobs(tiling)
    groups = min(jobs, device.compute_units)
    corners = {f"CORNER_{axis}": reach.start for axis, reach in zip("DHW", product.reaches, strict=True)}
    return launch(
        "product_wgmma.cl",
        "product_wgmma",
        product.problem,
        device,
        {operand: product.tensors[name] for operand, (name, _) in product.operands.items()},
        groups=groups,
        group_size=128 * (config.consumers + 1),
        defines=defines,
        sizes=product.sizes(tiling) | corners | dict(JOBS=jobs, GROUPS=groups),
        maps=TensorMaps(tuple(recipes), copies=groups),
        reach=product.reach(tiling),
    )


class Wgmma(Solver):
    """Takes any layout: an operand that the copy engine cannot reach is first copied into the workspace."""

    name, id, family = "implicit_gemm_wgmma", 1005, Family.IMPLICIT_GEMM
    requires = (
        feature("wgmma"),
        one_of("dtype", FLOAT16, BFLOAT16),
        at_least("batch", lambda problem: problem.batch, 1, why="a tensor map cannot be empty"),
        _groups_are_whole_lines,
        _patches_can_be_gathered,
        at_most("rows, columns or terms", lambda problem: max(Product(problem, LINE).extents), 2**30),
    )
    space = (
        Space(rows=(64, 128, 192, 256, 384), columns=(32, 64, 96, 128, 160, 192, 256), consumers=(1, 2, 3))
        .where("whole blocks for each consumer", lambda config: config.rows % (64 * config.consumers) == 0)
        .where("one consumer only for one block", lambda config: config.consumers > 1 or config.rows == 64)
        .where("the sums fit the registers", lambda config: _sums(config) <= _MOST_SUMS[config.consumers])
        .where("at most two blocks a consumer", lambda config: config.rows <= 128 * config.consumers)
    )

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        product, space = _packing(problem, device).product, self.space
        (a, _), (b, _) = product.operands.values()
        if not tensor_maps.lines_run_along_depth(product, b):
            space = space.where("whole lines of columns", lambda config: config.columns % LINE == 0)
        if a == WEIGHTS:
            space = space.where("the rows fit a box", lambda config: config.rows <= _MAX_BOX)
        if _flushes(problem):
            space = space.where("room for totals", lambda config: 2 * _sums(config) <= _MOST_SUMS[config.consumers])
        return space

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        packing = _packing(problem, device)
        copying = sum(launch_ms(device) + traffic_ms(2 * target.nbytes, device) for _, target in packing.copies)
        return copying + _schedule(packing, device, config)[0]

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        packing = _packing(problem, device)
        workspace = copy(packing.workspace)
        _, tiling = _schedule(packing, device, config)
        by_taps = packing.product.result == WEIGHTS and packing.product.roles[0] == FILTER
        main = in_splits(
            packing.product.problem,
            device,
            workspace,
            tiling.splits,
            (GROUP, ITEM, *SPATIAL, CHANNEL) if by_taps else problem.result.order,
            lambda part: [_launch(Product(part, LINE), device, config, tiling, _flushes(problem))],
        )
        copies = [tensor_maps.repack(problem, device, *pair) for pair in packing.copies]
        return workspace.plan(copies + main)
