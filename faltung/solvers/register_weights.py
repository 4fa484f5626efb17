"""Tiles of the weight gradient on a CPU: the host's half of kernels/register_weights.cl."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from faltung.kernels.macros import ceil_div, even_size, round_up
from faltung.plans import DeviceInfo, Launch
from faltung.problem import Problem
from faltung.problem.tensor import CHANNEL, HEIGHT, ITEM, WIDTH
from faltung.solvers import rows
from faltung.solvers.cost import clocks_ms, launch_ms, overlapped_ms, traffic_ms
from faltung.solvers.lines import FILTERS_LAST, lanes_of, line_launch, term_type
from faltung.solvers.product import is_pointwise, product_of, spans
from faltung.solvers.register_image import LOCAL_BYTES
from faltung.solvers.space import Config
from faltung.solvers.splits import LONGEST_SERIAL_SUM, in_splits, split_count
from faltung.solvers.workspace import Workspace

_JOBS = 2  # for each compute unit, that even out their shares


def _room(problem: Problem, device: DeviceInfo) -> tuple[int, int, int]:
    """The elements that the totals, the patch and the strip may have."""
    elements = min(device.local_bytes - 1024, LOCAL_BYTES) // term_type(problem).itemsize
    return elements * 9 // 16, elements * 5 // 16, elements // 8


@dataclass(frozen=True)
class Tile:
    """`pitch` channels by `k` filters, over `h` rows by `w` pixels at a time."""

    problem: Problem
    device: DeviceInfo
    config: Config
    members: int
    pitch: int
    k: int
    h: int
    w: int

    @property
    def strip(self) -> int:
        return self.config.vectors * lanes_of(self.problem, self.device)

    @property
    def patch_pixels(self) -> int:
        axes = zip((self.h, self.w), self.problem.stride[1:], spans(self.problem)[1:], strict=True)
        return math.prod((size - 1) * step + span + 1 for size, step, span in axes)

    @property
    def in_place(self) -> bool:
        """For a 1x1 layer with so few channels that copying them would take as long as multiplying."""
        problem, (groups, filters, channels) = self.problem, self.problem.w.shape[:3]
        is_dense = all(t.strides[CHANNEL] == 1 and t.is_even((CHANNEL, WIDTH)) for t in (problem.x, problem.y))
        is_whole = filters % self.strip == 0 and channels % self.config.run == self.pitch % self.config.run == 0
        is_plain = is_pointwise(problem) and problem.dtype == term_type(problem) and not self.members
        return is_dense and is_whole and is_plain and groups == 1 and max(filters, channels) <= 96

    @property
    def fits(self) -> bool:
        totals, patch, strip = _room(self.problem, self.device)
        taps, run = self.problem.filter_height * self.problem.filter_width, self.config.run
        has_totals = (taps * (round_up(self.pitch, run) + run - 1) + 1) * self.k <= totals
        return has_totals and self.patch_pixels * self.pitch <= patch and self.h * self.w * self.strip <= strip

    @property
    def blocks(self) -> int:
        groups, filters, channels, deep, *_ = self.problem.w.shape
        return groups * deep * ceil_div(channels, self.pitch) * ceil_div(filters, self.k)

    @property
    def tiles(self) -> int:
        depth, height, width = self.problem.y.spatial
        return self.problem.batch * depth * ceil_div(height, self.h) * ceil_div(width, self.w)

    def _splits(self, workspace: Workspace) -> tuple[int, int]:
        units = self.device.compute_units
        is_even = self.blocks % units == 0 or self.blocks >= 8 * units
        wanted = 1 if is_even else round_up(ceil_div(_JOBS * units, self.blocks), units // math.gcd(units, self.blocks))
        return split_count(self.problem, workspace, self.tiles, wanted, LONGEST_SERIAL_SUM)

    @property
    def time_ms(self) -> float:
        problem, config, lanes = self.problem, self.config, lanes_of(self.problem, self.device)
        taps, sums = problem.filter_height * problem.filter_width, config.slots * config.run * config.vectors
        term = max(sums, 8.5, config.slots * config.run + config.vectors + 2) / 2 + 0.3
        passes = (
            ceil_div(taps * ceil_div(min(self.pitch, problem.w.shape[CHANNEL]), config.run), config.slots)
            * self.k
            / self.strip
        )
        multiplying = passes * (self.h * (self.w * term + 4) + sums + 25)
        image, features = (3 if tensor.channels_last else 8 for tensor in (problem.x, problem.y))
        staging = image * self.patch_pixels * ceil_div(self.pitch, lanes) + features * self.h * self.w * self.k / lanes
        splits, split_tiles = self._splits(Workspace(self.device))
        clocks = (
            split_tiles * (multiplying + staging * (not self.in_place)) + taps * self.pitch * self.k / lanes * 8 + 1000
        )
        working = clocks_ms(ceil_div(self.blocks * splits, self.device.compute_units) * clocks, self.device)
        adding = (splits > 1) * (launch_ms(self.device) + traffic_ms((splits + 2) * 4 * problem.w.size, self.device))
        return launch_ms(self.device) + overlapped_ms(working, traffic_ms(problem.nbytes, self.device)) + adding

    def _launch(self, problem: Problem, splits: int, split_tiles: int) -> Launch:
        (defines, sizes), (_, patch, strip), w = (
            rows.macros(product_of(problem), self.device),
            _room(problem, self.device),
            problem.w,
        )
        is_flat = problem.writes_evenly((WIDTH, HEIGHT, CHANNEL)) and problem.filter_height * problem.filter_width > 1
        defines |= dict(
            VECTORS=self.config.vectors,
            MEMBER_WIDTH=self.members,
            RUN=self.config.run,
            SLOTS=self.config.slots,
            PITCH=self.pitch,
            TILE_K=self.k,
        )
        defines |= dict(SPAN_H=spans(problem)[1] + 1, SPAN_W=spans(problem)[2] + 1, PATCH_ROOM=patch)
        defines |= dict(IN_PLACE=self.in_place, STRIP_AHEAD=problem.y.channels_last)
        defines |= dict(MOST_PIXELS=strip // self.strip, TAPS_LAST=is_flat, TURNS=w.order[-1] != ITEM)
        sizes |= dict(
            TILE_H=self.h, TILE_W=self.w, SPLITS=splits, SPLIT_TILES=split_tiles, SPLIT_STRIDE=w.size * (splits > 1)
        )
        sizes["JOINS_ROWS"] = 2 * (self.w == problem.y.shape[WIDTH] > 1 and problem.y.is_even((WIDTH, HEIGHT)))
        reads, reach = {"IMAGE": problem.x, "FEATURES": problem.y}, w.offset + splits * w.size
        return line_launch("register_weights", problem, self.device, reads, self.blocks * splits, defines, sizes, reach)

    def launches(self, workspace: Workspace) -> list[Launch]:
        splits, split_tiles = self._splits(workspace)
        order = self.problem.w.order if min(self.problem.w.strides) >= 0 else FILTERS_LAST
        return in_splits(
            self.problem, self.device, workspace, splits, order, lambda part: [self._launch(part, splits, split_tiles)]
        )


def tiles_for(problem: Problem, device: DeviceInfo, config: Config, members: int) -> Iterator[Tile]:
    """The two highest that fit, of each pitch and width."""
    lanes, (filters, channels), (_, height, width) = lanes_of(problem, device), problem.w.shape[1:3], problem.y.spatial
    k = even_size(filters, config.filters, config.vectors * lanes)
    most = _room(problem, device)[0] // (k * problem.filter_height * problem.filter_width) - config.run
    pitches = {even_size(channels, wish, lanes) for wish in (lanes, 32, 48, 64, 96, 128, 192) if wish <= most}
    if members:
        pitches = {lanes}
    elif channels < lanes or not pitches:
        pitches = {even_size(channels, max(min(most, lanes - 1), 1))}
    widths = {even_size(width, wish) for wish in (8, 32, 64, 120, 240, 480)}
    for pitch, w in itertools.product(pitches, widths):
        heights = sorted({even_size(height, max(pixels // w, 1)) for pixels in (8, 30, 60, 120, 240, 480)})
        tiles = (Tile(problem, device, config, members, pitch, k, h, w) for h in heights[::-1])
        yield from itertools.islice((tile for tile in tiles if tile.fits), 2)
