"""Depthwise convolution with a small filter, on a GPU: each element is loaded about once."""

import functools
import math
from dataclasses import dataclass

from faltung.kernels.macros import ceil_div, even_size, launch, register_limit, round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_WEIGHTS, INT8, Problem
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import GROUP
from faltung.solvers import rows
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import launch_ms, overlapped_ms, traffic_ms, unit_flops_per_ms
from faltung.solvers.depthwise import CHANNELS_LAST, DEPTHWISE, OF_THE_CHANNELS, SHORT_STRIDES
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, Product, product_of
from faltung.solvers.requirements import at_most, kind_of_device
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_SERIAL_SUM, in_splits
from faltung.solvers.workspace import Workspace

_GROUP_SIZE, _UNIT_REGISTERS = 128, 2**16
_MOST_REGISTERS, _SPARE_REGISTERS = 248, 40
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_RUN_TYPES = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4", 32: "uint8"}  # by their bytes


@dataclass(frozen=True)
class _Strips:
    """The names are those of depthwise_strips.cl."""

    product: Product
    device: DeviceInfo
    config: Config

    @property
    def lags(self) -> int:
        return max(len(self.product.reaches[1]) - 1, 0) // self.product.steps[1] + 1

    @property
    def words(self) -> int:
        """0 unless the rows of a column share words."""
        is_possible = self.product.problem.dtype == INT8 and "ptx" in self.device.features
        return is_possible * ceil_div(self.lags * self.product.steps[1], 4)

    @property
    def taps(self) -> int:
        """The registers that one channel's filter takes."""
        deep, high, wide = self.product.problem.filter_size
        return ceil_div(deep, self.product.skips[0]) * min(self.words * self.product.phases[1] or high, high) * wide

    @property
    def runs(self) -> int:
        """Those that one step loads."""
        product, item_w = self.product, self.config.item_w
        columns = (item_w - 1) * product.steps[2] + len(product.reaches[2])
        planes = ceil_div(product.problem.filter_size[0], product.skips[0])
        return planes * product.steps[1] * columns + item_w * (product.result == WEIGHTS)

    @property
    def results(self) -> int:
        """The runs that one step completes, or else the gradients that it takes."""
        return self.config.item_w * math.prod(self.product.phases[1:])

    @property
    def registers(self) -> int:
        dtype, lanes = self.product.problem.dtype, self.config.lanes
        carried = self.words * self.runs // self.product.steps[1] or self.lags * self.results
        held = (self.taps + carried + self.config.item_w) * lanes * sum_type(dtype).itemsize // 4
        return held + self.config.ahead * self.runs * ceil_div(lanes * dtype.itemsize, 4) + _SPARE_REGISTERS

    @property
    def resident(self) -> int:
        return min(_UNIT_REGISTERS // (_GROUP_SIZE * self.registers), 8)

    @property
    def along_rows(self) -> bool:
        return not self.product.tensors[IMAGE].channels_last

    @property
    def in_a_row(self) -> int:
        """The strips that lie side by side, as far as a work-group takes them."""
        width = product_of(self.device.tiled_like or self.product.problem).grid[2]
        return even_size(ceil_div(width, self.config.item_w), _GROUP_SIZE)

    @functools.cached_property
    def across(self) -> int:
        """Keeps most work-items busy, on whole sectors and long runs of memory."""
        if self.along_rows:
            return min(_GROUP_SIZE // self.in_a_row, self.product.problem.groups, 64)
        vectors = self.product.problem.groups // self.config.lanes
        size = self.config.lanes * self.product.problem.dtype.itemsize

        def merit(count: int) -> float:
            busy = vectors / round_up(vectors, count) * (_GROUP_SIZE // count * count)
            is_whole = count == vectors or count * size % _SECTOR_BYTES == 0
            return busy / (1 + 0.1 * _LINE_BYTES / (count * size)) * (1 if is_whole else 0.7)

        return max(range(1, min(vectors, 64) + 1), key=merit)

    @property
    def workers(self) -> int:
        most = _GROUP_SIZE // self.across
        return most // self.in_a_row * self.in_a_row if self.along_rows else most

    @property
    def blocks(self) -> int:
        return ceil_div(self.product.problem.groups, self.across * self.config.lanes)

    @functools.cached_property
    def schedule(self) -> tuple[int, int, int]:
        """The steps of the busiest worker, the height of a strip, and the work-groups for each block of channels."""
        product, (_, height, width) = self.product, self.product.grid
        columns = product.problem.batch * product.tensors[FEATURES].spatial[0] * ceil_div(width, self.config.item_w)
        slots = max(self.resident * self.device.compute_units // self.blocks, 1)
        longest, options = LONGEST_SERIAL_SUM // self.config.item_w, []
        for segment in sorted({min(ceil_div(height, round(1.3**i)), longest) for i in range(32)}):
            loads = ceil_div(columns * ceil_div(height, segment), self.workers)
            turns = ceil_div(loads, slots)
            steps = turns * (round_up(segment + self.lags - 1, self.config.ahead) + 2)
            options.append((steps, segment, ceil_div(loads, min(turns, longest // segment))))
        return min(options)


def _launch(problem: Problem, strips: _Strips) -> Launch:
    product, device, config, (_, segment, groups) = strips.product, strips.device, strips.config, strips.schedule
    defines, sizes = rows.macros(product, device)
    defines |= dict(OUT_LANES=config.lanes, OUT_ALIGNED=problem.result.is_aligned([GROUP], config.lanes))
    defines |= dict(ITEM_W=config.item_w, AHEAD=config.ahead, ACROSS=strips.across, WORKERS=strips.workers)
    defines |= dict(ALONG_ROWS=strips.along_rows, IN_WORDS=strips.words > 0)
    defines["RUN_TYPE"] = _RUN_TYPES[config.lanes * problem.dtype.itemsize]
    for axis, reach in zip("HW", product.reaches[1:], strict=True):
        defines |= {f"CORNER_{axis}": reach.start, f"SPAN_{axis}": max(len(reach), 1)}
    sizes |= dict(SEGMENT=segment, ALL_WORKERS=groups * strips.workers)
    to_weights = product.result == WEIGHTS
    return launch(
        "depthwise_strips.cl",
        "depthwise_strips",
        problem,
        device,
        {name.upper(): product.tensors[name] for name in (IMAGE, FEATURES if to_weights else WEIGHTS)},
        groups=groups * strips.blocks,
        group_size=_GROUP_SIZE,
        defines=defines | register_limit(device, _GROUP_SIZE * strips.resident),
        sizes=sizes | dict(SPLIT_STRIDE=problem.w.size * (to_weights and groups > 1)),
        reach=problem.result.offset + groups * problem.w.size,
        compiled_in=OF_THE_CHANNELS,
    )


class DepthwiseStrips(Solver):
    """A work-item slides down a strip of `item_w` pixels by `lanes` channels, and loads `ahead` steps early."""

    name, id, family = "depthwise_strips", 1009, Family.DIRECT
    requires = (
        kind_of_device(is_cpu=False, why="a CPU has too few registers"),
        *DEPTHWISE,
        SHORT_STRIDES,
        at_most("taps", lambda problem: math.prod(problem.filter_size), 49 * 2),
        at_most("taps in a row", lambda problem: problem.filter_size[2], 15),
    )
    space = Space(lanes=(1, 2, 4, 8), item_w=(1, 2, 4, 7), ahead=(1, 2, 3, 5))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        def fits(config: Config) -> bool:
            is_aligned = all(tensor.is_aligned([GROUP], config.lanes) for tensor in (problem.x, problem.y))
            local_bytes = max(64 * math.prod(problem.filter_size), _GROUP_SIZE * problem.filter_size[2]) * config.lanes
            strips = _Strips(product_of(problem), device, config)
            return (
                (is_aligned or config.lanes == 1)
                and (config.lanes < 8 or strips.words > 0)
                and (config.item_w < 7 if strips.along_rows else config.item_w > 1)
                and (config.ahead < 5 or strips.along_rows or strips.words > 0)
                and strips.registers <= _MOST_REGISTERS
                and local_bytes * sum_type(problem.dtype).itemsize <= device.local_bytes
                and device.max_group_size >= _GROUP_SIZE
            )

        return self.space.where("aligned vectors that fit the registers", fits)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        strips, size = _Strips(product_of(problem), device, config), config.lanes * problem.dtype.itemsize
        moving = (strips.runs + strips.results) * (2 + config.lanes * (problem.dtype.itemsize < 4))
        instructions = strips.taps * config.item_w * config.lanes + moving + 20
        steps, _, groups = strips.schedule
        resident = min(ceil_div(groups * strips.blocks, device.compute_units), strips.resident)
        sectors = 4 * (strips.runs + 2 * strips.results) * (1 + config.item_w / 2) * strips.along_rows
        sectors *= 1 + 0.2 * strips.results * (strips.product.result != WEIGHTS)
        step_clocks = max(max(instructions, sectors) * (resident + 0.6), 1100 / config.ahead) * (1 + 0.2 / size)
        step_clocks *= 1 + (0.1 if strips.product.result == WEIGHTS else 0.3) / config.ahead
        arithmetic = 2 * steps * step_clocks * _GROUP_SIZE / unit_flops_per_ms(device)
        launches = 1 + (problem.direction is BACKWARD_WEIGHTS)
        return launches * launch_ms(device) + overlapped_ms(arithmetic, traffic_ms(problem.nbytes, device), 4)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        strips, workspace = _Strips(product_of(problem), device, config), Workspace(device)
        splits = strips.schedule[2] if problem.direction is BACKWARD_WEIGHTS else 1
        return workspace.plan(
            in_splits(problem, device, workspace, splits, CHANNELS_LAST, lambda part: [_launch(part, strips)])
        )
