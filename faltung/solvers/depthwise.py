"""Depthwise convolution with the channels last."""

import math

from faltung.kernels.macros import ceil_div, launch, register_limit, round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_WEIGHTS, FLOAT32, INT8, DType, Epilogue, Problem, Tensor
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import CHANNEL, DEPTH, GROUP, ITEM, SPATIAL
from faltung.solvers import rows
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import CPU_CACHE_BYTES, launch_ms, overlapped_ms, traffic_ms, unit_flops_per_ms
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, Product, product_of
from faltung.solvers.requirements import Refusal, at_least, at_most
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_SERIAL_SUM, add_splits, in_splits, split_count
from faltung.solvers.workspace import Workspace

_GROUP_SIZE = 128
_MOST_TAPS, _MOST_COLUMNS = 15, 160  # of one row, in registers at a time
_GPU_ITEMS, _CPU_SPLIT_BYTES = 1536, 2**19  # in each compute unit; of the tensors, for one split
_MOST_CPU_SUMS = 49  # of a weight gradient's work-item: one row of taps alone would wait for each addition
CHANNELS_LAST = (ITEM, CHANNEL, *SPATIAL, GROUP)


def _channels_are_adjacent(problem: Problem, _: DeviceInfo) -> Refusal | None:
    strides = (problem.x.strides[GROUP], problem.y.strides[GROUP])
    return None if strides == (1, 1) else Refusal("strides of x and y between groups", (1, 1), strides, "channels last")


DEPTHWISE = (
    at_most("channels in a group", lambda problem: problem.w.shape[CHANNEL], 1),
    at_most("filters in a group", lambda problem: problem.w.shape[ITEM], 1),
    at_least("batch", lambda problem: problem.batch, 1),
)
FLAT = (
    at_most("depth", lambda problem: max(t.shape[DEPTH] for t in (problem.x, problem.w, problem.y)), 1),
    at_most("padding in depth", lambda problem: abs(problem.padding[0]), 0),
)
SHORT_STRIDES = at_most("stride", lambda problem: max(problem.stride), 4)
OF_THE_CHANNELS = (
    *("G", "ACROSS", "CHANNEL_BLOCKS"),
    *(f"{name}_STRIDE_5" for name in ("IMAGE", "FEATURES", "OUT")),
    *(f"WEIGHTS_STRIDE_{axis}" for axis in range(6)),
)
"""Sizes that are worth compiling in, since loads can then add constants to one address."""


def _tap_block(product: Product) -> int:
    taps = product.problem.filter_size[2]
    return taps if taps <= _MOST_TAPS else round_up(8, product.skips[2])


def _columns(product: Product, item_w: int) -> int:
    return (item_w - 1) * product.steps[2] + len(product.reach(2, _tap_block(product)))


def _registers(product: Product, config: Config) -> int:
    """Those of a GPU's work-item that hold sums and columns."""
    sums = _tap_block(product) if product.result == WEIGHTS else config.item_w * product.phases[2]
    return config.lanes * (sums + min(_columns(product, config.item_w), config.item_w * _tap_block(product)))


def _sum_type(problem: Problem, device: DeviceInfo) -> DType:
    """A CPU multiplies int8 faster as float32, which is exact for short sums."""
    is_exact = device.is_cpu and problem.dtype == INT8 and math.prod(problem.filter_size) <= 1024
    return FLOAT32 if is_exact else sum_type(problem.dtype)


def _spread(problem: Problem, device: DeviceInfo, config: Config) -> tuple[int, int]:
    """The vectors of channels that are worked on side by side, and the number of such blocks."""
    vectors = ceil_div(problem.groups, config.lanes)
    blocks = min(
        range(ceil_div(vectors, 32), ceil_div(vectors, 8) + 1)[:16], key=lambda count: round_up(vectors, count)
    )
    if device.is_cpu and problem.direction is BACKWARD_WEIGHTS:
        return 1, vectors
    return ceil_div(vectors, blocks), blocks


def _prefetched_bytes(device: DeviceInfo) -> int:
    """Others share the cache. But short vectors ask for each line twice, which pays only well beyond the cache."""
    return CPU_CACHE_BYTES // 4 if device.vector_width == 16 else 2 * CPU_CACHE_BYTES


def _launch(
    problem: Problem, device: DeviceInfo, config: Config, other: dict[str, Tensor], items: int, **macros: dict[str, int]
) -> Launch:
    product, group_size = product_of(problem), 1 if device.is_cpu else min(_GROUP_SIZE, device.max_group_size)
    defines, sizes = rows.macros(product, device)
    reach = product.reach(2, _tap_block(product))
    aligned = {"OUT_ALIGNED": problem.result, **{f"{name}_ALIGNED": tensor for name, tensor in other.items()}}
    defines |= {name: not device.is_cpu and t.is_aligned([GROUP], config.lanes) for name, t in aligned.items()}
    defines |= dict(OUT_LANES=config.lanes, ITEM_W=config.item_w, TAP_BLOCK=_tap_block(product))
    defines |= dict(CORNER_W=reach.start, SPAN_W=len(reach), LOADS_ALIGNED=not device.is_cpu, **macros["defines"])
    defines["PREFETCHES"] = device.prefetches and problem.nbytes > _prefetched_bytes(device)
    defines["SUM_TYPE"] = _sum_type(problem, device).name
    registers = _registers(product, config)
    defines |= register_limit(device, 768 if registers <= 48 else 512 if registers <= 96 else 384)
    return launch(
        "depthwise.cl",
        "depthwise",
        problem,
        device,
        {"IMAGE": product.tensors[IMAGE], **other},
        groups=ceil_div(items, group_size),
        group_size=group_size,
        defines=defines,
        sizes=sizes | dict(CHANNEL_BLOCKS=_spread(problem, device, config)[1], **macros["sizes"]),
        reach=problem.result.offset + macros["sizes"].get("SPLITS", 1) * problem.result.size,
        compiled_in=OF_THE_CHANNELS,
    )


def _image_launches(problem: Problem, device: DeviceInfo, config: Config, workspace: Workspace) -> list[Launch]:
    product, launches, dtype = product_of(problem), [], _sum_type(problem, device)
    weights = product.tensors[WEIGHTS]
    if config.packs and weights.size * dtype.itemsize <= workspace.free_bytes:
        packed = workspace.take(dtype, weights.shape, CHANNELS_LAST, packed=True)
        launches.append(add_splits(problem.with_result(packed, Epilogue()), device, weights, 1))
        weights = packed
    (vectors, blocks), width = _spread(problem, device, config), product.grid[2]
    segment = min(round_up(width, config.item_w), 16 * config.item_w) if device.is_cpu else config.item_w
    across, each = (1, vectors) if device.is_cpu else (vectors, 1)
    items = across * blocks * ceil_div(width, segment) * problem.batch * math.prod(problem.result.spatial[:2])
    defines, sizes = dict(VECTORS=each), dict(ACROSS=across)
    (sizes if device.is_cpu else defines)["SEGMENT"] = segment
    return [*launches, _launch(problem, device, config, {"WEIGHTS": weights}, items, defines=defines, sizes=sizes)]


def _weight_launches(problem: Problem, device: DeviceInfo, config: Config, workspace: Workspace) -> list[Launch]:
    product, (across, blocks) = product_of(problem), _spread(problem, device, config)
    (depth, height, width), (deep, high, wide) = product.grid, problem.filter_size
    tiles = problem.batch * depth * height * ceil_div(width, config.item_w)
    row_block = high if device.is_cpu and high * wide <= _MOST_CPU_SUMS else 1
    items = across * blocks * deep * high // row_block * ceil_div(wide, _tap_block(product))
    wanted = problem.nbytes // _CPU_SPLIT_BYTES if device.is_cpu else _GPU_ITEMS * device.compute_units // items
    splits, split_tiles = split_count(
        problem, workspace, tiles, min(wanted, tiles // 4), LONGEST_SERIAL_SUM // config.item_w
    )
    sizes = dict(ACROSS=across, SPLITS=splits, SPLIT_TILES=split_tiles, SPLIT_STRIDE=problem.w.size * (splits > 1))
    other = {"FEATURES": product.tensors[FEATURES]}
    return in_splits(
        problem,
        device,
        workspace,
        splits,
        CHANNELS_LAST,
        lambda part: [
            _launch(part, device, config, other, items * splits, defines=dict(ROW_BLOCK=row_block), sizes=sizes)
        ],
    )


class Depthwise(Solver):
    """Vectors of channels, with no local memory. `packs` first copies the weights into that form."""

    name, id, family = "depthwise", 1006, Family.DIRECT
    requires = (
        *DEPTHWISE,
        _channels_are_adjacent,
        SHORT_STRIDES,
        at_most("taps", lambda problem: math.prod(problem.filter_size), LONGEST_SERIAL_SUM),
        at_most("columns under a tile", lambda problem: _columns(product_of(problem), 4), _MOST_COLUMNS),
    )
    space = Space(lanes=(1, 2, 4, 8, 16), item_w=(2, 4, 7, 8, 14), packs=(0, 1))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        product, to_weights = product_of(problem), problem.direction is BACKWARD_WEIGHTS
        space = self.space.where("only weights that are read are packed", lambda c: not (c.packs and to_weights))
        if device.is_cpu:
            lanes = min(device.vector_width, 1 << problem.groups.bit_length() - 1)
            most = 8 if device.vector_width == 8 else 16
            return space.where(
                "whole vectors that fit the registers",
                lambda c: c.lanes == lanes and c.item_w * product.phases[2] <= most,
            )

        def fits(config: Config) -> bool:
            is_aligned = all(tensor.is_aligned([GROUP], config.lanes) for tensor in (problem.x, problem.y))
            return is_aligned and config.lanes * problem.dtype.itemsize <= 16 and _registers(product, config) <= 128

        return space.where("aligned vectors that fit the registers", fits)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        product, to_weights = product_of(problem), problem.direction is BACKWARD_WEIGHTS
        taps, columns = _tap_block(product), _columns(product, config.item_w)
        loads = min(columns, config.item_w * taps) + (config.item_w if to_weights else taps)
        gathers = 0 if to_weights or config.packs else 3 * taps
        per_load = 1.5 if device.is_cpu else (problem.dtype.itemsize < 4) + 4 / config.lanes
        work = 1 + (loads * per_load + gathers * (8 if device.is_cpu else 1) + 12 / config.lanes) / (
            config.item_w * taps
        )
        work *= (
            round_up(product.grid[2], config.item_w)
            / product.grid[2]
            * (1 + columns * config.lanes / ((600 + 9000 * to_weights) if device.is_cpu else 150))
        )
        work *= device.vector_width / config.lanes if device.is_cpu else 1.25
        arithmetic = work * problem.flops / (unit_flops_per_ms(device) * device.compute_units)
        launches = 1 + (config.packs or to_weights)
        return launches * launch_ms(device) + overlapped_ms(arithmetic, traffic_ms(problem.nbytes, device))

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        workspace = Workspace(device)
        launches = _weight_launches if problem.direction is BACKWARD_WEIGHTS else _image_launches
        return workspace.plan(launches(problem, device, config, workspace))
