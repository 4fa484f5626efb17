"""Tiles of the forward pass and the data gradient on a CPU: the host's half of kernels/register_tiles.cl."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, even_size
from faltung.plans import PACKED, DeviceInfo, Launch
from faltung.problem import FORWARD, INT8, Problem, Tensor
from faltung.problem.tensor import CHANNEL, GROUP, HEIGHT, WIDTH
from faltung.solvers import rows
from faltung.solvers.cost import clocks_ms, launch_ms, overlapped_ms, traffic_ms
from faltung.solvers.lines import lanes_of, line_launch, term_type
from faltung.solvers.product import FEATURES, IMAGE, Product, product_of
from faltung.solvers.space import Config

LOCAL_BYTES = 248 * 1024
_MOST_RUNS, _MOST_TERMS = 512, 1024  # the latter in registers, which is exact for int8
_MOST_STAGED_TERMS = 256
_OWN_PIXELS = 2  # for each channel, from which a core does better to read every group's weights
_HEIGHTS = {round(1.4**i) for i in range(13)}


@dataclass(frozen=True)
class Tile:
    """`pitch` channels at a time, of `k` filters by `h` rows by `w` pixels."""

    product: Product
    device: DeviceInfo
    config: Config
    members: int
    in_place: bool
    stages_strips: bool
    pitch: int
    k: int
    h: int
    w: int
    groups_first: bool = False  # in the order of the jobs

    def with_own_pixels(self) -> "Tile":
        """With each core on its own part of the pixels in all groups, as in the launches before and after it.

        Cores that share no cache are slow to read what another has just written.
        """
        _, batch, filters, *_ = self.product.problem.result.shape
        pixels = batch * math.prod(self.product.grid)
        own = ceil_div(pixels, self.device.compute_units)
        if pixels > self.product.grid[2] or filters > self.k or own < _OWN_PIXELS * max(self.pitch, self.k):
            return self
        return replace(self, w=min(self.w, even_size(pixels, own, self.config.run)), groups_first=True)

    @property
    def room(self) -> tuple[int, int]:
        """The elements that the patch and the totals may have."""
        elements = min(self.device.local_bytes - 1024, LOCAL_BYTES) // term_type(self.product.problem).itemsize
        return (0, elements) if self.in_place and not self.stages_strips else (elements // 2, elements // 2)

    @property
    def patch_pixels(self) -> int:
        axes = zip((self.h, self.w), self.product.steps[1:], self.product.reaches[1:], strict=True)
        return 0 if self.in_place else math.prod((size - 1) * step + max(len(reach), 1) for size, step, reach in axes)

    @functools.cached_property
    def stores_directly(self) -> bool:
        product, problem, config = self.product, self.product.problem, self.config
        is_one_pass = self.pitch >= product.tensors[IMAGE].shape[CHANNEL] and problem.filter_size[0] == 1
        is_whole = problem.result.shape[CHANNEL] % (config.vectors * lanes_of(problem, self.device)) == 0
        is_whole &= problem.result.shape[WIDTH] % (config.run * product.phases[2]) == 0
        is_plain = not problem.epilogue.parts and problem.result.strides[CHANNEL] == 1 and problem.dtype != INT8
        is_near = max(map(abs, problem.result.strides[HEIGHT:])) < 2**20
        return is_one_pass and is_whole and is_plain and is_near and not product.borders[0] and product.phases[0] == 1

    @property
    def fits(self) -> bool:
        totals = (self.h * self.w + self.config.run) * self.product.phases[2] * self.k * (not self.stores_directly)
        staged = self.patch_pixels + self.stages_strips * self.config.vectors * lanes_of(
            self.product.problem, self.device
        )
        is_within = staged * self.pitch <= self.room[0] and totals <= self.room[1]
        return is_within and self.h * self.w <= _MOST_RUNS * self.config.run

    @property
    def jobs(self) -> int:
        (groups, batch, filters, depth, *_), (_, height, width) = self.product.problem.result.shape, self.product.grid
        in_space = depth * self.product.live_phases[1] * ceil_div(height, self.h) * ceil_div(width, self.w)
        return groups * batch * in_space * ceil_div(filters, self.k)

    @property
    def time_ms(self) -> float:
        product, config, problem = self.product, self.config, self.product.problem
        lanes, (image, result) = lanes_of(problem, self.device), (product.tensors[name] for name in (IMAGE, FEATURES))
        channels, (deep, high, wide) = self.members or image.shape[CHANNEL], problem.filter_size
        passes = ceil_div(image.shape[CHANNEL], self.pitch) * deep / product.phases[0]
        taps = deep * high * wide / math.prod(product.phases[:2])
        tiles = ceil_div(self.h * self.w // config.run, config.slots) * self.k / (config.vectors * lanes)
        sums = config.slots * config.run * config.vectors
        term = max(sums, 8.5, config.slots * config.run + config.vectors + 2) / 2 + 0.3
        is_one_line = self.pitch == image.shape[CHANNEL] == image.strides[WIDTH] < lanes  # a row is copied as it lies
        loops = taps / wide if is_one_line and problem.direction is FORWARD and problem.dilation[2] == 1 else taps
        multiplying = tiles * (taps * channels * term + 4 * loops + passes * product.phases[2] * (sums + 15))
        strided = 6 * lanes / min(self.pitch, self.k) * (problem.groups > 1)  # short runs defeat the cache's guesses
        per_pixel = ceil_div(self.pitch, lanes) * (2.5 + strided if image.channels_last else 8)
        staging = passes * self.patch_pixels * (2.5 * self.pitch / lanes if is_one_line else per_pixel)
        storing = self.h * self.w * product.phases[2] * self.k / lanes * (2 + strided if result.channels_last else 9)
        weights = taps * channels * self.k / lanes * (5 if self.stages_strips else 2)
        clocks = multiplying + staging + storing * (0.5 if self.stores_directly else 1) + weights + 2000
        working = clocks_ms((ceil_div(self.jobs, self.device.compute_units) + 0.2) * clocks, self.device)
        return launch_ms(self.device) + overlapped_ms(working, traffic_ms(problem.nbytes, self.device))

    def launch(self, packed: Tensor) -> Launch:
        product, problem, config = self.product, self.product.problem, self.config
        image, (defines, sizes) = product.tensors[IMAGE], rows.macros(product, self.device)
        for axis, reach in zip("HW", product.reaches[1:], strict=True):
            defines |= {f"CORNER_{axis}": reach.start, f"SPAN_{axis}": max(len(reach), 1)}
        defines |= dict(
            VECTORS=config.vectors,
            RUN=config.run,
            SLOTS=config.slots,
            PITCH=self.pitch,
            TILE_K=self.k,
            MOST_RUNS=_MOST_RUNS,
        )
        defines |= dict(MEMBER_WIDTH=self.members, IN_PLACE=self.in_place, STORES_DIRECTLY=self.stores_directly)
        defines |= dict(PATCH_ROOM=self.room[0], TOTALS_ROOM=self.room[1] * (not self.stores_directly))
        defines |= dict(TURNS=not problem.result.channels_last, PIXEL_STRIDE=image.strides[WIDTH] * self.in_place)
        defines["TERM_LOOP"] = '_Pragma("unroll 3")' if self.pitch % 3 == 0 else '_Pragma("unroll 2")'
        defines |= dict(
            STAGES_STRIPS=self.stages_strips, WEIGHTS_AHEAD=problem.w.size > 2**20 and not self.stages_strips
        )
        defines["NEAR_GROUPS"] = self.groups_first or abs(image.strides[GROUP]) < abs(image.strides[WIDTH])
        joins = product.phases[1] == 1 and self.w * product.phases[2] == problem.result.shape[WIDTH] > 1
        sizes |= dict(TILE_H=self.h, TILE_W=self.w, LIVE_PHASES_H=product.live_phases[1])
        sizes["JOINS_ROWS"] = 2 * (joins and problem.writes_evenly((WIDTH, HEIGHT)))
        reads, most = {"IMAGE": image, "WEIGHTS": packed}, packed.span.stop + self.k * packed.size
        varying = ("N", "OUT_STRIDE_1")
        return line_launch("register_tiles", problem, self.device, reads, self.jobs, defines, sizes, most, varying)


def tiles_for(problem: Problem, device: DeviceInfo, config: Config, members: int) -> Iterator[Tile]:
    """Those that fit, of the tiles that cut the rows and the columns evenly."""
    product, lanes = product_of(problem), lanes_of(problem, device)
    image, (_, height, width) = product.tensors[IMAGE], product.grid
    channels, taps = image.shape[CHANNEL], problem.filter_height * problem.filter_width
    is_near = max(map(abs, image.strides[HEIGHT:])) < 2**20
    is_plain = problem.dtype == term_type(problem) and image.strides[CHANNEL] == 1 and is_near
    in_place = is_plain and not any(product.borders[1:]) and width % config.run == 0
    most = channels if members else min(_MOST_TERMS // taps, _MOST_TERMS if in_place else 128 if taps < 4 else 64)
    stages = in_place and problem.w.buffer not in ("w", PACKED)  # an image that with_pixels_as_filters has put there
    most = min(most, _MOST_STAGED_TERMS) if stages else most
    pitch = even_size(channels, most // lanes * lanes or most, lanes if min(channels, most) >= lanes else 1)
    pitch = channels if in_place and pitch > channels else pitch
    k = even_size(problem.result.shape[CHANNEL], config.filters, config.vectors * lanes)
    heights = sorted({even_size(height, wish) for wish in _HEIGHTS})
    for w in {even_size(width, wish, config.run) for wish in (6, 24, 48, 96, 192, 384, 768)}:
        tiles = (Tile(product, device, config, members, in_place, stages, pitch, k, h, w) for h in heights)
        yield from itertools.takewhile(lambda tile: tile.fits, tiles)
