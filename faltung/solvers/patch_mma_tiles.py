"""Tiles for the patch kernels on tensor cores: what each needs and costs, and the search for a good one."""

import functools
import math
from dataclasses import dataclass

from faltung.kernels.macros import ceil_div, even_size, round_up
from faltung.plans import DeviceInfo
from faltung.problem import Problem
from faltung.problem.tensor import CHANNEL, WIDTH
from faltung.solvers.cost import overlapped_ms, traffic_ms
from faltung.solvers.patch_mma_layers import Layer, layer_of
from faltung.solvers.product import FEATURES, IMAGE
from faltung.solvers.space import Config
from faltung.solvers.splits import LONGEST_TENSOR_SUM
from faltung.solvers.staging import Patch, Source, patch_of, rows_at_once

TEAM_SIZE, _MOST_WARPS = 128, 20
_UNIT_REGISTERS, _UNIT_BYTES = 2**16, {True: 227 * 1024, False: 99 * 1024}  # on Hopper, and at least on the others
_SMALL_WEIGHTS = 2**13  # bytes that are not worth sharing between teams
_LATENCY = 1800  # of memory, in clocks


@dataclass(frozen=True)
class Stores:
    """How results leave: in runs of `task_lanes` from registers, and of `lanes` to the tensor."""

    task_lanes: int
    lanes: int
    issuing: float  # clocks, as a Patch's
    writing: float
    elements: int = 0  # that are gathered
    row_pitch: int = 0
    plane_pitch: int = 0
    down: int = 1


class Tile:
    """`size` has the groups, the columns, and the pixels in depth, height and width. The kernels explain the rest."""

    def __init__(self, layer: Layer, device: DeviceInfo, config: Config, size: dict[str, int]) -> None:
        self.layer, self.device, self.config, self.size = layer, device, config, size
        self.g, self.n, self.d, self.h, self.w = size.values()
        self.spots = self.d * self.h * self.w // (16 * config.run)
        self.families = self.count("g") * self.count("n")  # work-groups that own different weights
        self.tiles = layer.product.problem.batch * math.prod(map(self.count, "dhw"))
        self.blocks_m = even_size(layer.pairs, config.pairs)
        self.pair_warps = round_up(ceil_div(layer.pairs, self.blocks_m), 4 if config.wgmma else 1)
        self.owners = self.g * self.n // (8 * config.blocks) * (self.pair_warps if layer.to_weights else 1)
        if layer.to_weights:
            wanted = min(_UNIT_REGISTERS // (32 * self.registers * config.teams), 16) // self.owners
            self.sharers = ceil_div(self.spots, ceil_div(self.spots, max(wanted, 1)))
            self.team_size, self.weights_bytes = 32 * self.owners * self.sharers, 0
        else:
            self.sharers, self.team_size = 1, TEAM_SIZE
            self.weights_bytes = layer.pairs * (32 * layer.slides * self.g * self.n + 8)
        shares = "wgmma" in device.features and (config.wgmma or self.weights_bytes > _SMALL_WEIGHTS)
        self.teams = config.teams if shares and not layer.to_weights else 1  # in a work-group

    def count(self, axis: str) -> int:
        return ceil_div(self.layer.extents[axis], self.size[axis])

    @property
    def registers(self) -> int:
        layer, config = self.layer, self.config
        fragments = layer.fragments[config.run if config.wgmma or not layer.to_weights else 1]
        fragments *= max(config.wgmma, 1)
        if layer.to_weights:
            return 4 * self.blocks_m * (layer.slides * config.blocks + fragments) + 32
        return 4 * (config.run * config.blocks + fragments) + 32

    @functools.cached_property
    def patches(self) -> dict[str, Patch]:
        layer, product, pixels = self.layer, self.layer.product, [self.d, self.h, self.w]
        axes = zip(pixels, product.steps, product.reaches, strict=True)
        extents = [(size - 1) * step + len(reach) for size, step, reach in axes]
        extents[2] += layer.padded == 4 and layer.window[2] % 2  # the last unit's second tap
        image = _source(layer, IMAGE, layer.padded, self.w * product.steps[2] % 4)
        patches = {IMAGE: patch_of(image, self.g, extents, product.steps[1], self.team_size, self.config.buffers)}
        if layer.to_weights:
            features = _source(layer, FEATURES, self.n, self.w % 4)
            patches[FEATURES] = patch_of(features, self.g, pixels, None, self.team_size, self.config.buffers)
        return patches

    @functools.cached_property
    def stores(self) -> Stores:
        layer, phases = self.layer, self.layer.product.phases
        if layer.to_weights:
            return Stores(1, 1, 0, 0)
        filters, width, rows = min(self.n, layer.filters), self.w * phases[2], self.h * phases[1]
        is_last, aligned = _result_runs(layer)
        results = self.g * min(self.n, layer.columns) * self.d * self.h * self.w
        if is_last:
            held, lanes = math.gcd(2 * self.config.blocks, filters, layer.filters, 8), math.gcd(filters, aligned)
        else:
            held, lanes = math.gcd(2 * self.config.run, 8) if phases[2] == 1 else 1, math.gcd(width, aligned)
        fills_sectors = is_last and min(held, lanes) >= 4 and filters % 8 == 0
        if fills_sectors or (math.prod(phases) > 1 and self.n < layer.columns):
            lanes = min(held, lanes)
            return Stores(lanes, lanes, results * (1 + 8 / lanes) / 128, results / (3 * lanes if fills_sectors else 1))
        row_pitch = round_up(width * (self.g * filters if is_last else 1), 8) | 8
        plane_pitch = self.d * phases[0] * rows * row_pitch + 8
        across, slow, outer = (self.g * filters, rows, 1) if is_last else (rows, filters, self.g)
        instructions, down = rows_at_once(width * across // lanes, slow, 9 * outer * self.d * phases[0], TEAM_SIZE)
        splits_sectors = self.count("w") > 1 and width * (1 if not is_last else layer.filters) % 16
        writing = results * (2 / held + 4 / lanes + (40 / width if splits_sectors else 0)) / 32
        elements = round_up(plane_pitch * (1 if is_last else self.g * filters), 16)
        return Stores(held, lanes, instructions + results / 64, writing, elements, row_pitch, plane_pitch, down)

    @functools.cached_property
    def local_bytes(self) -> int:
        staged = sum(patch.layout["bytes"] for patch in self.patches.values())
        if self.layer.to_weights:
            return max(staged, 16 * self.team_size * self.config.blocks * (self.sharers > 1)) + 1024
        gathered = self.stores.elements * (4 if self.layer.product.problem.epilogue.parts else 2)
        return self.weights_bytes + self.teams * (staged + gathered + 4) + 384

    @property
    def fits(self) -> bool:
        is_hopper, resident = "wgmma" in self.device.features, self.config.teams
        threads = round_up(self.team_size * resident, 128)
        if self.team_size > 32 * _MOST_WARPS or self.registers > min(_UNIT_REGISTERS // threads + 12, 255):
            return False
        room = (_UNIT_BYTES[is_hopper] + 1024) * self.teams // resident - 1024
        return self.local_bytes <= (room if is_hopper else min(room, self.device.local_bytes))

    @functools.cached_property
    def groups(self) -> int:
        """The work-groups of a family."""
        slots = max(self.config.teams // self.teams * self.device.compute_units // self.families, 1)
        if self.teams > 1:
            return min(slots, self.tiles)
        rounds = ceil_div(self.tiles, slots)
        if self.layer.to_weights:
            rounds = min(
                rounds, max(LONGEST_TENSOR_SUM // (16 * self.config.run * ceil_div(self.spots, self.sharers)), 1)
            )
        return ceil_div(self.tiles, rounds)

    def _multiplying(self) -> tuple[float, float, float]:
        """The clocks that a tile keeps the tensor cores, local memory and the schedulers busy."""
        layer, run, blocks, wgmma = self.layer, self.config.run, self.config.blocks, self.config.wgmma
        if layer.to_weights:
            rounds = float(self.owners * round_up(self.spots, self.sharers) * self.blocks_m)
            rounds *= round_up(self.team_size * self.config.teams, 128) / (self.team_size * self.config.teams)
            columns = run / self.blocks_m
        else:
            rounds = round_up(self.owners * round_up(self.spots, 4 if wgmma else 1), 4) * layer.pairs
            columns = layer.slides
        products, fragments = run * layer.slides, layer.fragments[run]
        if wgmma:
            return (
                rounds * products * (blocks + 1.4 - 0.1 * wgmma),
                rounds * (4 * fragments + products * blocks / 2),
                rounds * 8,
            )
        loads = fragments + columns * ceil_div(blocks, 2)
        return rounds * products * blocks * 1.9, rounds * 4 * loads, rounds * (products * blocks + loads + 6) / 4

    @functools.cached_property
    def time_ms(self) -> float:
        """The factors are fitted to measurements on an H100."""
        layer, config, patches, units = self.layer, self.config, self.patches.values(), self.device.compute_units
        tensor, reading, issuing = self._multiplying()
        reading = 0.85 * reading + 1.75 * self.stores.writing + 1.3 * sum(patch.writing for patch in patches)
        issuing += self.stores.issuing + sum(patch.issuing for patch in patches) + 0.2 * self.team_size
        loading = sum(patch.loading for patch in patches)
        busy = sum(clocks**2.4 for clocks in (tensor, reading, 1.1 * issuing, loading)) ** (1 / 2.4)
        waiting = _LATENCY * max(sum(patch.waits for patch in patches), config.buffers == 1) + loading / config.buffers
        alone = waiting + max(tensor, reading) + issuing * 256 / min(self.team_size, 512)

        teams = min(
            ceil_div(self.groups * self.families, units) * self.teams, ceil_div(self.tiles * self.families, units)
        )
        round_clocks = overlapped_ms(teams * busy, alone * ceil_div(teams, config.teams), 2.5)
        spilled = max(self.registers + 8 - _UNIT_REGISTERS // round_up(self.team_size * config.teams, 128), 0)
        weights = self.g * self.n * layer.pairs * layer.slides * teams / self.teams * (3 if layer.to_weights else 8)
        clocks = (
            ceil_div(self.tiles, self.groups * self.teams) * round_clocks * (1 + spilled / 200) + weights + _LATENCY
        )
        partials = 10 * self.groups * layer.product.problem.w.size / layer.merged * layer.to_weights
        moving = 0.93 * traffic_ms(layer.product.problem.nbytes + partials, self.device)
        return overlapped_ms(clocks * 1e-3 / self.device.clock_mhz, moving, 3)


@functools.lru_cache(maxsize=256)
def _source(layer: Layer, name: str, padded: int, step: int) -> Source:
    corner = layer.product.reaches[2].start if name == IMAGE else 0
    return Source.of(layer.product.tensors[name], padded, corner, step)


@functools.lru_cache(maxsize=64)
def _result_runs(layer: Layer) -> tuple[bool, int]:
    """Whether the result has its channels last, and the longest aligned runs along those or its rows."""
    result = layer.product.problem.result
    axis = CHANNEL if result.channels_last else WIDTH
    return result.channels_last, next((count for count in (8, 4, 2) if result.is_aligned([axis], count)), 1)


@functools.lru_cache(maxsize=1024)
def tile_for(problem: Problem, device: DeviceInfo, config: Config) -> Tile | None:
    """Grows the smallest tile along the axis that gains most, while it fits. The fastest on the way wins."""
    layer, model = layer_of(problem), device.tiled_like and tile_for(device.tiled_like, device.afresh, config)
    if model and model.layer.merged == layer.merged and (kept := Tile(layer, device, config, model.size)).fits:
        return kept
    units = dict(g=1, n=8 * config.blocks, d=1, h=8, w=2 * config.run)
    tiles = [tile] if (tile := Tile(layer, device, config, units)).fits else []
    while tiles and tiles[-1].time_ms < 1.3 * min(tile.time_ms for tile in tiles):
        size, larger = tiles[-1].size, []
        for axis, extent in layer.extents.items():
            if size[axis] < extent:
                grown = max(even_size(extent, 2 * size[axis], units[axis]), size[axis] + units[axis])
                larger.append(Tile(layer, device, config, size | {axis: grown}))
        if not (fitting := [tile for tile in larger if tile.fits]):
            break
        tiles.append(min(fitting, key=lambda tile: tile.time_ms))
    return min(tiles, key=lambda tile: tile.time_ms, default=None)
