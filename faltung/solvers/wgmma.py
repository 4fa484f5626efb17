"""The implicit GEMM on Hopper's tensor cores."""

import math
from copy import copy
from dataclasses import replace

from faltung.kernels.macros import ceil_div, launch, wgmma_operands
from faltung.plans import DeviceInfo, Launch, Plan, TensorMaps
from faltung.problem import BFLOAT16, FLOAT16, FLOAT32, INT8, Problem
from faltung.problem.tensor import CHANNEL
from faltung.solvers import tensor_maps
from faltung.solvers.base import Family, Solver
from faltung.solvers.groups import diagonal_blocks
from faltung.solvers.packing import Packing, groups_to_merge, packing_for, repack, turn
from faltung.solvers.product import FILTER, IMAGE, OF_THE_FILTER, WEIGHTS, Product, Tiling, product_of
from faltung.solvers.requirements import Refusal, at_least, at_most, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_TENSOR_SUM, Engine, add_splits, in_splits, schedule
from faltung.solvers.tensor_maps import LINE_BYTES
from faltung.solvers.workspace import Workspace

_LOCAL_BYTES, _MAX_STAGES, _MAX_BOX = 226 * 1024, 16, 256
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # of the producer and of each consumer, by the number of consumers
_MOST_SUMS = {1: 128, 2: 192, 3: 128}  # in one thread
_FLUSH_STEPS = 8  # the slices that tensor cores may add up for a float32 result
_PAIRS = {1: 1, 2: 3, 3: 6}  # the products of planes that matter, by the number of planes


def _sums(config: Config) -> int:
    return config.rows * config.columns // (128 * config.consumers)


def patches_can_be_gathered(problem: Problem, _: DeviceInfo) -> Refusal | None:
    return tensor_maps.patch_refusal(product_of(problem))


def _groups_can_be_aligned(problem: Problem, _: DeviceInfo) -> Refusal | None:
    channels = product_of(problem).tensors[IMAGE].shape[CHANNEL]
    if problem.groups == 1 or (channels > 1 and groups_to_merge(problem)):
        return None
    return Refusal("channels in a group", "more than 1, and some groups that fill 16 bytes together", channels)


def _slice_bytes(product: Product) -> int:
    return product.channel_block * product.problem.dtype.itemsize


def storing_clocks(product: Product, config: Config) -> float:
    return config.rows * config.columns / (12 if product.stores_aligned(8) else 6)


def schedule_for(packing: Packing, device: DeviceInfo, config: Config) -> tuple[float, Tiling]:
    product, clock_ms = packing.product, 1e-3 / device.clock_mhz
    line = product.channel_block
    multiplying = config.rows * config.columns / 32 * (1.25 if config.consumers == 1 else 1.17)  # clocks for a slice
    reading = config.rows / 64 * (64 + config.columns)  # operands from local memory
    straddles = product.problem.groups > 1 and product.tensors[IMAGE].shape[CHANNEL] % (
        line // 2
    )  # two lines of memory
    copying = (4.8 if straddles else 2.8) * (config.rows + config.columns)
    storing = 1200 + storing_clocks(product, config) * (1.5 if config.consumers == 1 else 1)
    longest = 2**26 if packing.flushes or product.problem.dtype == INT8 else LONGEST_TENSOR_SUM
    pairs = _PAIRS[packing.planes]
    share = _slice_bytes(product) / LINE_BYTES
    slice_ms = max(share * pairs * max(multiplying, reading), packing.planes * max(share**0.6 * copying, 300))
    slice_ms *= clock_ms
    slice_ms *= 1.08 if packing.flushes else 1
    slice_ms *= 1.3 if config.rows >= product.extents[0] + 64 else 1  # the copy engine is slow to fill in zeros
    term_ms = slice_ms / line
    engine = Engine(config.rows, config.columns, line, term_ms, storing * clock_ms, device.compute_units, longest)
    return schedule(product, engine, device, packing.workspace.free_bytes)


def _can_start_from_residual(product: Product) -> bool:
    epilogue = product.problem.epilogue
    if epilogue.residual is None or epilogue.scale or epilogue.alpha != 1 or product.problem.dtype == INT8:
        return False
    is_aligned = epilogue.residual.is_aligned(product.digits(product.result, product.roles[1]), 8)
    return is_aligned and epilogue.residual.dtype.itemsize == 2


def warp_stores(product: Product) -> dict[str, int | str]:
    """Stores fill whole sectors: a thread stores a run of 8 narrow elements or 2 wide ones, or a warp 32."""
    problem, in_runs = product.problem, product.stores_aligned(8)
    is_narrow = in_runs and problem.result.dtype.itemsize <= 2
    starts = is_narrow and _can_start_from_residual(product)
    word_rows = 2 // problem.result.dtype.itemsize if starts or (is_narrow and not problem.epilogue.residual) else 0
    manner = dict(WORD_ROWS=word_rows, RESIDUAL_FIRST=starts, OUT_ALIGNED=in_runs)
    manner["COLUMNS_ARE_CHANNELS"] = product.roles[1] == FILTER
    return dict(OUT_LANES=8 if is_narrow and not word_rows else 2 if in_runs else 1, **manner)


def _engine_defines(product: Product, config: Config) -> dict[str, int | str]:
    stages = min(_LOCAL_BYTES // ((config.rows + config.columns) * _slice_bytes(product) + 16), _MAX_STAGES)
    # One instruction must fit the registers that a thread has at entry, which are 128 with three consumers.
    instructions = 2 if config.consumers == 3 and config.columns > 192 else 1
    defines = wgmma_operands(config.columns // instructions, product.problem.dtype)
    defines["SLICE_TERMS"] = product.channel_block
    if config.consumers in _REGISTERS:
        defines["PRODUCER_REGISTERS"], defines["CONSUMER_REGISTERS"] = _REGISTERS[config.consumers]
    return defines | dict(TILE_ROWS=config.rows, TILE_COLUMNS=config.columns, CONSUMERS=config.consumers, STAGES=stages)


def _launch(product: Product, device: DeviceInfo, config: Config, tiling: Tiling, packing: Packing) -> Launch:
    planes = packing.planes
    defines = product.defines() | _engine_defines(product, config) | warp_stores(product)
    defines |= dict(PLANES=planes, FLUSH_STEPS=_FLUSH_STEPS // _PAIRS[planes] * packing.flushes)
    defines |= dict(
        MAP_RANK=tensor_maps.map_rank(product), STACKS_GROUPS=tensor_maps.stacks_groups(product.tensors[IMAGE])
    )
    recipes = []
    for (operand, (name, _)), tile in zip(product.operands.items(), (config.rows, config.columns), strict=True):
        defines[f"{operand}_TENSOR"] = name + "_rows" * tensor_maps.has_lines_along_rows(product, name)
        defines[f"{operand}_ALONG_DEPTH"] = tensor_maps.lines_run_along_depth(product, name)
        recipes.append(tensor_maps.tensor_map(product, name, tile, planes))
    jobs = product.jobs(tiling)
    groups = min(jobs, device.compute_units)
    sizes = product.sizes(tiling) | dict(G=product.problem.groups, JOBS=jobs, GROUPS=groups)
    sizes |= {f"CORNER_{axis}": reach.start for axis, reach in zip("DHW", product.reaches, strict=True)}
    sizes["PHASE_PERIOD"] = ceil_div(groups, math.prod(product.live_phases))
    return launch(
        "product_wgmma.cl",
        "product_wgmma",
        product.problem,
        device,
        {operand: product.tensors[name] for operand, (name, _) in product.operands.items()},
        groups=groups,
        group_size=128 * (config.consumers + 1),
        defines=defines,
        sizes=sizes,
        maps=TensorMaps(tuple(recipes), copies=groups),
        reach=product.largest_index(tiling),
        compiled_in=OF_THE_FILTER,
    )


def space_for(packing: Packing) -> Space:
    product, space = packing.product, Wgmma.space
    (a, _), (b, _) = product.operands.values()
    if not tensor_maps.lines_run_along_depth(product, b):
        space = space.where("whole lines of columns", lambda config: config.columns % 64 == 0)
    if a != IMAGE or product.pixel_block > 1:
        space = space.where("the rows fit a box", lambda config: config.rows <= _MAX_BOX)
    if packing.flushes:
        space = space.where("room for totals", lambda config: 2 * _sums(config) <= _MOST_SUMS[config.consumers])
    return space


def multiply(
    problem: Problem, packing: Packing, device: DeviceInfo, config: Config, workspace: Workspace
) -> list[Launch]:
    """The launches for the product of a problem's packing."""
    packed, (_, tiling) = packing.product.problem, schedule_for(packing, device, config)

    def main(part: Problem) -> list[Launch]:
        return [_launch(replace(packing.product, problem=part), device, config, tiling, packing)]

    if packing.merged > 1 and packing.product.result == WEIGHTS:
        size = len(packed.w.span)
        room = workspace.take(FLOAT32, (1, 1, 1, 1, 1, size), range(6), copies=tiling.splits)
        partials = replace(packed.w, dtype=FLOAT32, offset=room.offset)
        adding = add_splits(problem, device, diagonal_blocks(partials, problem.w), tiling.splits, size)
        return [*main(replace(packed, w=partials)), adding]
    return in_splits(packed, device, workspace, tiling.splits, packing.product.partials_order, main)


class Wgmma(Solver):
    """Takes any layout: an operand that the copy engine cannot reach is first copied into the workspace."""

    name, id, family = "implicit_gemm_wgmma", 1005, Family.IMPLICIT_GEMM
    requires = (
        feature("wgmma"),
        one_of("dtype", FLOAT16, BFLOAT16, FLOAT32, INT8),
        at_least("batch", lambda problem: problem.batch, 1, why="a tensor map cannot be empty"),
        _groups_can_be_aligned,
        patches_can_be_gathered,
        at_most("rows, columns or terms", lambda problem: max(product_of(problem, 128).extents), 2**30),
    )
    space = (
        Space(rows=(64, 128, 192, 256, 384), columns=(32, 64, 96, 128, 160, 192, 256), consumers=(1, 2, 3))
        .where("whole blocks for each consumer", lambda config: config.rows % (64 * config.consumers) == 0)
        .where("one consumer only for one block", lambda config: config.consumers > 1 or config.rows == 64)
        .where("the sums fit the registers", lambda config: _sums(config) <= _MOST_SUMS[config.consumers])
        .where("at most two blocks a consumer", lambda config: config.rows <= 128 * config.consumers)
    )

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return space_for(packing_for(problem, device))

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        packing = packing_for(problem, device)
        return packing.copying_ms(device) + schedule_for(packing, device, config)[0]

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        packing = packing_for(problem, device)
        workspace = copy(packing.workspace)
        launches = [repack(problem, device, *pair, packing.planes) for pair in packing.copies]
        launches += multiply(problem, packing, device, config, workspace)
        if packing.result:
            launches.append(turn(problem, device, packing.product.problem.result, packing.result))
        return workspace.plan(launches)
