"""Tiles for the direct kernels, and how their patches lie in local memory: the host's half of kernels/patch.h."""

import functools
import math
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, even_size, round_up
from faltung.plans import DeviceInfo
from faltung.problem import BACKWARD_WEIGHTS, Problem, Tensor
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, WIDTH
from faltung.solvers.product import FEATURES, IMAGE, Product, product_of
from faltung.solvers.space import Config

_LOCAL_BYTES = {False: 46 * 1024, True: 96 * 1024}  # on a GPU and on a CPU: four work-groups, or the second cache
_RUN_BYTES = 64  # with the channels last, a tile takes at least this much of each pixel


@dataclass(frozen=True)
class Patch:
    """A tensor's share of a tile. The names are those of patch.h."""

    channels: int
    rows: int
    columns: int
    step: int
    phase_pitch: int
    row_pitch: int
    plane_pitch: int
    lanes: int
    channels_last: bool


@dataclass(frozen=True)
class Tile:
    """Groups, filters, channels at a time, rows of the result, and pixels in a row."""

    product: Product
    device: DeviceInfo
    config: Config
    g: int
    k: int
    c: int
    h: int
    w: int

    @property
    def to_weights(self) -> bool:
        return self.product.problem.direction is BACKWARD_WEIGHTS

    def _lanes(self, tensor: Tensor, channels: int) -> int:
        """The longest aligned run that a work-item can load."""
        for lanes in (8, 4, 2):
            if not tensor.channels_last:
                fits = lanes <= 4 and not self.device.is_cpu and tensor.is_aligned([WIDTH], lanes)
            elif channels == tensor.shape[CHANNEL]:
                fits = self.g * channels % lanes == 0 and tensor.is_aligned([CHANNEL, GROUP], lanes)
            else:
                fits = channels % lanes == 0 and tensor.is_aligned([CHANNEL], lanes)
            if fits and (self.device.is_cpu or lanes * tensor.dtype.itemsize <= 16):
                return lanes
        return 1

    def _patch(self, tensor: Tensor, channels: int, rows: int, halo: int, step: int, skew: int = 1) -> Patch:
        """On a GPU, a row is an odd number of vectors long, and a plane as long as `skew` rows, modulo the banks."""
        lanes, vector = self._lanes(tensor, channels), self.config.item_w if self.device.is_cpu else 4
        columns = round_up((self.w - 1) * step + 1 + halo, 1 if tensor.channels_last else lanes)
        phase_pitch = round_up(max(ceil_div(columns, step), self.w + halo // step), vector)
        row_pitch, plane_pitch = step * phase_pitch, rows * step * phase_pitch
        if not self.device.is_cpu:
            row_pitch |= 4
            plane_pitch = rows * row_pitch + (skew - rows) * row_pitch % 32
        return Patch(channels, rows, columns, step, phase_pitch, row_pitch, plane_pitch, lanes, tensor.channels_last)

    @functools.cached_property
    def reach_w(self) -> range:
        """The columns that pixel 0 meets, from the start of an aligned run on."""
        image, reach = self.product.tensors[IMAGE], self.product.reach(2)
        return range(reach.start - reach.start % (1 if image.channels_last else self._lanes(image, self.c)), reach.stop)

    @functools.cached_property
    def patches(self) -> dict[str, Patch]:
        product, image = self.product, self.product.tensors[IMAGE]
        rows = (self.h // product.phases[1] - 1) * product.steps[1] + max(len(product.reach(1)), 1)
        skew = product.problem.filter_size[1] if self.to_weights else 1
        patches = {IMAGE: self._patch(image, self.c, rows, max(len(self.reach_w), 1) - 1, product.steps[2], skew)}
        if self.to_weights:
            patches[FEATURES] = self._patch(product.tensors[FEATURES], self.k, self.h, 0, 1)
        return patches

    @property
    def spots(self) -> int:
        return self.h * self.w // self.config.item_w

    @property
    def units(self) -> int:
        """The items of a weight gradient that have different taps."""
        return self.g * self.k // self.config.item_k * self.c * self.product.problem.filter_size[1]

    @property
    def sharers(self) -> int:
        if self.device.is_cpu or not self.to_weights:
            return 1
        return ceil_div(self.spots, ceil_div(self.spots, max(self.config.size // self.units, 1)))

    @property
    def items(self) -> int:
        return self.units * self.sharers if self.to_weights else self.g * self.k // self.config.item_k * self.spots

    @property
    def local_bytes(self) -> int:
        _, rows, taps = self.product.problem.filter_size
        staged = self.g * sum(patch.channels * patch.plane_pitch for patch in self.patches.values())
        if self.to_weights:
            elements = max(staged, self.items * taps)
        else:
            elements = staged + self.g * self.k // self.config.item_k * (
                self.c * rows * round_up(taps * self.config.item_k, 4) + 4
            )
        return elements * sum_type(self.product.problem.dtype).itemsize

    @property
    def fits(self) -> bool:
        room = min(_LOCAL_BYTES[self.device.is_cpu], self.device.local_bytes - 256)
        return self.items <= self.config.size and self.local_bytes <= room

    def count(self, axis: str) -> int:
        """How many tiles cover the groups, the filters, the channels, the rows or the pixels of a row."""
        return ceil_div(_extents(self.product)[axis], getattr(self, axis))


def _extents(product: Product) -> dict[str, int]:
    features = product.tensors[FEATURES]
    sizes = (product.problem.groups, features.shape[CHANNEL], product.tensors[IMAGE].shape[CHANNEL])
    return dict(zip("gkchw", (*sizes, features.spatial[1], product.grid[2]), strict=True))


@functools.lru_cache(maxsize=512)
def tile_for(problem: Problem, device: DeviceInfo, config: Config) -> Tile | None:
    """Grows the smallest tile, an axis at a time and the most useful first, while it fits. None if that does not."""
    product, model = product_of(problem), device.tiled_like and tile_for(device.tiled_like, device.afresh, config)
    if model and (kept := replace(model, product=product)).fits:
        return kept
    extents, units = _extents(product), dict(g=1, k=config.item_k, c=1, h=product.phases[1], w=config.item_w)
    tile = Tile(product, device, config, **units)
    if not tile.fits:
        return None
    run = _RUN_BYTES // problem.dtype.itemsize
    is_last = problem.x.channels_last or problem.y.channels_last
    side_by_side = ceil_div(run, min(problem.w.shape[ITEM], problem.w.shape[CHANNEL])) if is_last else 1
    wishes = [("k", 4 * config.item_k), ("c", 4), ("g", side_by_side // 2), ("w", 16), ("h", 4), ("c", 8)]
    wishes += [("k", 8 * config.item_k), ("w", 32), ("h", 8), ("g", side_by_side), ("w", 64), ("h", 32)]
    if device.is_cpu and is_last and extents["c"] % config.item_w == 0:  # whole squares turn faster
        units["c"] = config.item_w
    if tile.to_weights:
        wishes.insert(3, ("c", 32))
    wishes += [("c", 32), ("w", 512), ("h", 128), ("g", 64)]
    for axis, wish in wishes:
        is_vector = axis in "gc" and is_last and extents[axis] % 4 == 0 and wish >= 4 > units[axis]
        for most in (int(min(wish, extents[axis]) * 0.8**tries) for tries in range(20)):
            size = even_size(extents[axis], max(most, 1), 4 if is_vector and most >= 4 else units[axis])
            if size <= getattr(tile, axis):
                break
            if (larger := replace(tile, **{axis: size})).fits:  # type: ignore[arg-type]
                tile = larger
                break
    return tile


def tiles_in_space(tile: Tile) -> int:
    problem = tile.product.problem
    return problem.batch * tile.product.tensors[FEATURES].spatial[0] * math.prod(map(tile.count, "hw"))
