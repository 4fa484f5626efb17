"""Depthwise convolution of small images with the channels first. kernels/depthwise_planes.cl explains the terms."""

import functools
import math
from dataclasses import dataclass

from faltung.kernels.macros import ceil_div, even_size, launch, register_limit, round_up
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import Problem, Tensor
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import GROUP, HEIGHT, WIDTH
from faltung.solvers import rows
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import clocks_ms, launch_ms, overlapped_ms, traffic_ms
from faltung.solvers.depthwise import DEPTHWISE, FLAT, OF_THE_CHANNELS
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, Product, product_of
from faltung.solvers.requirements import Refusal, at_most, kind_of_device
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import LONGEST_SERIAL_SUM, in_splits
from faltung.solvers.workspace import Workspace

_CHUNK_BYTES, _UNIT_REGISTERS, _UNIT_BYTES = 16, 2**16, 192 * 1024
_MOST_REGISTERS, _LATENCY = 168, 1500  # of a work-item; of memory, in clocks


def _plane_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.spatial) * tensor.dtype.itemsize


def _planes_are_adjacent(problem: Problem, _: DeviceInfo) -> Refusal | None:
    axes = (WIDTH, HEIGHT, GROUP)
    for tensor in problem.x, problem.y:
        if not tensor.is_even(axes) or not tensor.is_aligned(axes, _CHUNK_BYTES // tensor.dtype.itemsize):
            return Refusal(f"strides of {tensor.buffer}", "images that are aligned runs of planes", tensor.strides)
    return None


@dataclass(frozen=True)
class _Tile:
    product: Product
    device: DeviceInfo
    config: Config

    @property
    def to_weights(self) -> bool:
        return self.product.result == WEIGHTS

    @functools.cached_property
    def plane_bytes(self) -> list[int]:
        return [_plane_bytes(self.product.tensors[name]) for name in (IMAGE, FEATURES)]

    @functools.cached_property
    def planes(self) -> int:
        """As many as the work-group has columns and local memory for, in whole chunks."""
        unit, width = (
            _CHUNK_BYTES // math.gcd(_CHUNK_BYTES, *self.plane_bytes),
            self.product.tensors[FEATURES].shape[WIDTH],
        )
        most = min(self.config.size // width, 3 * self.device.local_bytes // (4 * sum(self.plane_bytes)))
        return even_size(self.product.problem.groups, max(most // unit, 1) * unit, unit)

    @property
    def group_size(self) -> int:
        return round_up(self.planes * self.product.tensors[FEATURES].shape[WIDTH], 32)

    @property
    def local_bytes(self) -> int:
        problem = self.product.problem
        shares = self.to_weights * problem.filter_width * self.group_size * sum_type(problem.dtype).itemsize
        return self.planes * sum(self.plane_bytes) + shares + 2 * _CHUNK_BYTES

    @property
    def registers(self) -> int:
        problem, fetched = self.product.problem, self.plane_bytes[: 1 + self.to_weights]
        held = (problem.filter_height + len(self.product.reaches[1]) + 2) * problem.filter_width
        chunks = sum(ceil_div(self.planes * nbytes, _CHUNK_BYTES * self.group_size) for nbytes in fetched)
        return held * sum_type(problem.dtype).itemsize // 4 + 4 * chunks + 32

    @property
    def fits(self) -> bool:
        is_small = self.group_size <= min(self.device.max_group_size, 384) and self.registers <= _MOST_REGISTERS
        return is_small and self.local_bytes <= self.device.local_bytes

    @property
    def resident(self) -> int:
        by_registers = _UNIT_REGISTERS // (self.group_size * round_up(self.registers, 8))
        return max(min(by_registers, _UNIT_BYTES // self.local_bytes, 1024 // self.group_size), 1)

    @property
    def blocks(self) -> int:
        return ceil_div(self.product.problem.groups, self.planes)

    @property
    def walkers(self) -> int:
        problem, slots = self.product.problem, self.config.waves * self.resident * self.device.compute_units
        images = min(
            ceil_div(problem.batch, max(slots // self.blocks, 1)), LONGEST_SERIAL_SUM // problem.y.shape[HEIGHT]
        )
        return ceil_div(problem.batch, images)


def _launch(problem: Problem, tile: _Tile) -> Launch:
    product, (defines, sizes) = tile.product, rows.macros(tile.product, tile.device)
    defines |= dict(TILE_G=tile.planes, CORNER_H=product.reaches[1].start, SPAN_H=max(len(product.reaches[1]), 1))
    splits = tile.walkers if tile.to_weights else 1
    return launch(
        "depthwise_planes.cl",
        "depthwise_planes",
        problem,
        tile.device,
        {name.upper(): product.tensors[name] for name in (IMAGE, FEATURES if tile.to_weights else WEIGHTS)},
        groups=tile.blocks * tile.walkers,
        group_size=tile.group_size,
        defines=defines | register_limit(tile.device, tile.group_size * tile.resident),
        sizes=sizes | dict(WALKERS=tile.walkers, SPLIT_STRIDE=problem.w.size * (splits > 1)),
        reach=problem.result.offset + splits * problem.result.size,
        compiled_in=(*"HWPQ", "RESULT_H", "RESULT_W", *OF_THE_CHANNELS),
    )


class DepthwisePlanes(Solver):
    """A work-group has up to `size` work-items, and there are enough to fill the device about `waves` times."""

    name, id, family = "depthwise_planes", 1017, Family.DIRECT
    compiles_each_size = True
    requires = (
        kind_of_device(is_cpu=False, why="a CPU reads rows at any alignment"),
        *DEPTHWISE,
        *FLAT,
        _planes_are_adjacent,
        at_most("rows", lambda problem: max(problem.x.shape[HEIGHT], problem.y.shape[HEIGHT]), 64),
        at_most("taps", lambda problem: math.prod(problem.filter_size), 49),
        at_most("products in a column", lambda p: p.y.shape[HEIGHT] * math.prod(p.filter_size), 1500),
    )
    space = Space(size=(128, 256), waves=(1, 2))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return self.space.where("a tile fits", lambda config: _Tile(product_of(problem), device, config).fits)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        product, (_, high, wide) = product_of(problem), problem.filter_size
        tile, (image, features) = (
            _Tile(product, device, config),
            (product.tensors[n].shape[HEIGHT] for n in (IMAGE, FEATURES)),
        )
        loads = image * ceil_div(wide, product.skips[2]) + features
        products = features * high * wide / math.prod(product.phases)
        clocks = tile.group_size / 32 * max(1.5 * loads, (1.4 * products + 2 * loads + 60) / 3)
        groups = ceil_div(tile.blocks * tile.walkers, device.compute_units)
        rounds = ceil_div(problem.batch, tile.walkers) + 1
        working = clocks_ms(rounds * max(groups * clocks, ceil_div(groups, tile.resident) * _LATENCY), device)
        launches = 1 + (tile.to_weights and tile.walkers > 1)
        return launches * launch_ms(device) + overlapped_ms(working, traffic_ms(problem.nbytes, device), 3)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        tile, workspace = _Tile(product_of(problem), device, config), Workspace(device)
        splits = tile.walkers if tile.to_weights else 1
        return workspace.plan(
            in_splits(problem, device, workspace, splits, problem.w.order, lambda part: [_launch(part, tile)])
        )
