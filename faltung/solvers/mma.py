"""The implicit GEMM on the tensor cores of Ampere and Ada."""

import functools
import math
from copy import copy
from dataclasses import replace

from faltung.kernels.macros import register_limit, round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BFLOAT16, FLOAT16, INT8, Problem
from faltung.problem.tensor import CHANNEL, ITEM
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import clocks_ms
from faltung.solvers.implicit_gemm import placed_launch
from faltung.solvers.packing import Packing, repack, room_for
from faltung.solvers.product import FILTER, PIXEL, WEIGHTS, Product, Tiling
from faltung.solvers.requirements import Refusal, at_least, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_TENSOR_SUM, Engine, in_splits, schedule
from faltung.solvers.tensor_maps import pitch_of
from faltung.solvers.wgmma import storing_clocks, warp_stores
from faltung.solvers.workspace import Workspace

_LOCAL_BYTES, _SLICE_BYTES, _MOST_STAGES = 48 * 1024, 64, 5


def _result_is_narrow(problem: Problem, _: DeviceInfo) -> Refusal | None:
    if problem.dtype == INT8 or problem.result.dtype.itemsize == 2:
        return None
    return Refusal("result.dtype", "a 16-bit type", problem.result.dtype, "tensor cores truncate as they add")


FOR_WARPS = (
    feature("ptx"),
    one_of("dtype", FLOAT16, BFLOAT16, INT8),
    _result_is_narrow,
    at_least("batch", lambda problem: problem.batch, 1),
)


def longest_sum(problem: Problem) -> int:
    return 2**26 if problem.dtype == INT8 else LONGEST_TENSOR_SUM


def _group_size(config: Config) -> int:
    return 32 * config.rows * config.columns // (config.warp_rows * config.warp_columns)


def _resident(config: Config) -> int:
    return min((256 if config.warp_rows * config.warp_columns > 64 * 32 else 512) // _group_size(config), 4)


@functools.lru_cache(maxsize=64)
def _packing(problem: Problem, device: DeviceInfo) -> Packing:
    """Operands must have aligned runs of 16 bytes along their channels, or 16-bit weights along their filters."""
    pitch = pitch_of(problem.dtype)
    product, workspace, copies = Product(problem, pitch), Workspace(device), []
    for name, _ in product.operands.values():
        view = product.tensors[name]
        may_cross = name == WEIGHTS and problem.dtype != INT8 and view.shape[CHANNEL] % pitch == 0
        if not view.is_aligned([ITEM if may_cross and product.fastest(name) == FILTER else CHANNEL], pitch):
            padded = (*view.shape[:CHANNEL], round_up(view.shape[CHANNEL], pitch), *view.spatial)
            target = room_for(name, padded, problem.dtype, workspace)
            copies.append((view, target))
            product = product.with_tensor(name, replace(target, shape=view.shape))
    return Packing(product, 1, 1, tuple(copies), None, workspace)


def _schedule(packing: Packing, device: DeviceInfo, config: Config) -> tuple[float, Tiling]:
    dtype, resident = packing.product.problem.dtype, _resident(config)
    multiplying = config.rows * config.columns / 64 * (1.9 + 20 / config.warp_rows + 20 / config.warp_columns)
    slice_ms = resident * max(multiplying, 2.3 * (config.rows + config.columns)) * 1e-3 / device.clock_mhz
    depth, longest = _SLICE_BYTES // dtype.itemsize, longest_sum(packing.product.problem)
    slots = resident * device.compute_units
    scattering = 3 if packing.product.roles[1] == PIXEL and packing.product.phases[2] > 1 else 1  # parts of sectors
    storing_ms = 3 * slice_ms + clocks_ms(resident * scattering * storing_clocks(packing.product, config), device)
    engine = Engine(config.rows, config.columns, depth, slice_ms / depth, storing_ms, slots, longest)
    return schedule(packing.product, engine, device, packing.workspace.free_bytes)


def _crosses(product: Product, name: str) -> bool:
    """Whether an operand's runs lie across the depth. An axis of one element says nothing of the order."""
    return product.result == WEIGHTS or (name == WEIGHTS and product.tensors[name].strides[ITEM] == 1)


def _launch(product: Product, device: DeviceInfo, config: Config, tiling: Tiling) -> Launch:
    stages = min(_LOCAL_BYTES // (_SLICE_BYTES * (config.rows + config.columns)), _MOST_STAGES)
    defines = warp_stores(product) | register_limit(device, _resident(config) * _group_size(config))
    defines |= dict(TILE_ROWS=config.rows, TILE_COLUMNS=config.columns, STAGES=stages)
    defines |= dict(WARP_ROWS=config.warp_rows, WARP_COLUMNS=config.warp_columns)
    slices, rest = divmod(product.padded_channels * product.problem.dtype.itemsize, _SLICE_BYTES)
    defines["WHOLE_SLICES"] = product.result != WEIGHTS and slices > 1 and not rest and _group_size(config) > 64
    for operand, (name, _) in product.operands.items():
        defines[f"{operand}_ALONG_DEPTH"] = not _crosses(product, name)
    return placed_launch("product_mma", product, device, tiling, _group_size(config), defines, {})


class Mma(Solver):
    """Takes any layout: an operand that has no aligned runs of channels is first copied into the workspace."""

    name, id, family, revision = "implicit_gemm_mma", 1013, Family.IMPLICIT_GEMM, 2
    requires = FOR_WARPS
    space = (
        Space(rows=(64, 96, 128), columns=(64, 128), warp_rows=(32, 48, 64), warp_columns=(32, 64))
        .where("warps cover the tile", lambda config: config.rows % config.warp_rows == 0)
        .where(
            "work-items share the copies evenly",
            lambda config: math.gcd(256, 4 * config.rows) % _group_size(config) == 0,
        )
        .where("several warps", lambda config: _group_size(config) > 32)
        .where("warps are about square", lambda config: abs(config.warp_rows - config.warp_columns) < 32)
    )

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        product = _packing(problem, device).product
        crosses = _crosses(product, product.operands["A"][0])
        return self.space.where("whole lines of rows", lambda config: config.rows % 64 == 0 or not crosses)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        packing = _packing(problem, device)
        return packing.copying_ms(device) + _schedule(packing, device, config)[0]

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        packing = _packing(problem, device)
        product, workspace, (_, tiling) = packing.product, copy(packing.workspace), _schedule(packing, device, config)
        launches = [repack(problem, device, *pair, planes=1) for pair in packing.copies]
        launches += in_splits(
            product.problem,
            device,
            workspace,
            tiling.splits,
            product.partials_order,
            lambda part: [_launch(replace(product, problem=part), device, config, tiling)],
        )
        return workspace.plan(launches)
