"""Tiles for the patch kernels on tensor cores: the host's half of kernels/fragments.h, which explains the terms."""

import functools
import math
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, even_size, round_up
from faltung.plans import DeviceInfo
from faltung.problem import BACKWARD_WEIGHTS, Problem, Tensor
from faltung.problem.tensor import CHANNEL, ITEM, WIDTH
from faltung.solvers.groups import can_merge_groups, with_merged_groups
from faltung.solvers.product import FEATURES, IMAGE, Product, product_of
from faltung.solvers.space import Config

WARPS, _MOST_WARPS = 8, 16


@dataclass(frozen=True)
class Layer:
    """The product with its groups merged, and its window."""

    product: Product
    merged: int
    channels: int
    padded: int
    filters: int
    gaps: tuple[int, ...]
    window: tuple[int, ...]

    @property
    def to_weights(self) -> bool:
        return self.product.problem.direction is BACKWARD_WEIGHTS

    @property
    def unit_pairs(self) -> int:
        return ceil_div(math.prod(self.window[:2]) * ceil_div(self.window[2] * self.padded, 8), 2)

    @property
    def columns(self) -> int:
        return self.filters * math.prod(self.product.phases)


@functools.lru_cache(maxsize=64)
def layer_of(problem: Problem) -> Layer:
    widest = max(problem.w.shape[ITEM], problem.w.shape[CHANNEL])
    counts = range(1, 8 // widest + 1) if can_merge_groups(problem) else ()
    merged = max((count for count in counts if problem.groups % count == 0), default=1)
    product = product_of(with_merged_groups(problem, merged))
    channels, filters = (product.tensors[name].shape[CHANNEL] for name in (IMAGE, FEATURES))
    gaps = tuple(
        1 if phases > 1 else dilation for phases, dilation in zip(product.phases, problem.dilation, strict=True)
    )
    window = tuple(len(reach[::gap]) for reach, gap in zip(product.reaches, gaps, strict=True))
    pairs_taps = channels <= 4 and product.problem.groups == 1 and product.steps[2] % 2 == 0 and gaps[2] == 1
    return Layer(product, merged, channels, 4 if pairs_taps else round_up(channels, 8), filters, gaps, window)


@dataclass(frozen=True)
class Patch:
    """The names are those of fragments.h."""

    padded: int
    depth: int
    rows: int
    columns: int
    step: int
    pixel_pitch: int
    row_pitch: int
    plane_pitch: int
    channels_last: bool
    is_aligned: bool


@dataclass(frozen=True)
class Stores:
    """How results leave: in runs of `task_lanes` from registers, and of `lanes` to the tensor."""

    gathers: bool
    task_lanes: int
    lanes: int
    row_pitch: int = 0
    plane_pitch: int = 0
    local_bytes: int = 0


@dataclass(frozen=True)
class Tile:
    """Groups, columns, and pixels in depth, height and width."""

    layer: Layer
    config: Config
    g: int
    n: int
    d: int
    h: int
    w: int

    def _patch(self, tensor: Tensor, padded: int, extents: list[int], step: int) -> Patch:
        depth, rows, columns = extents
        pixel_pitch = 2 * self.g * padded | 16 * (
            padded > 4 and not tensor.channels_last
        )  # spreads stores over the banks
        row_pitch = round_up(columns * pixel_pitch, 32)
        plane_pitch = rows * row_pitch + 16 * ceil_div(rows, step)
        is_aligned = tensor.is_aligned([CHANNEL], 8)
        return Patch(
            padded, depth, rows, columns, step, pixel_pitch, row_pitch, plane_pitch, tensor.channels_last, is_aligned
        )

    @functools.cached_property
    def patches(self) -> dict[str, Patch]:
        layer, product, pixels = self.layer, self.layer.product, [self.d, self.h, self.w]
        extents = [
            (size - 1) * step + len(reach)
            for size, step, reach in zip(pixels, product.steps, product.reaches, strict=True)
        ]
        extents[2] += layer.padded == 4 and layer.window[2] % 2  # the last unit's second tap
        patches = {IMAGE: self._patch(product.tensors[IMAGE], layer.padded, extents, product.steps[1])}
        if layer.to_weights:
            patches[FEATURES] = self._patch(product.tensors[FEATURES], self.n, pixels, 1)
        return patches

    @property
    def blocks_m(self) -> int:
        return even_size(self.layer.unit_pairs, self.config.blocks_m) if self.layer.to_weights else self.config.blocks_m

    @property
    def tasks(self) -> int:
        """For a weight gradient, the warps that own different sums."""
        if self.layer.to_weights:
            return self.g * self.n // (8 * self.config.blocks_n) * ceil_div(self.layer.unit_pairs, self.blocks_m)
        return self.g * self.n * self.d * self.h * self.w // (128 * self.config.blocks_n * self.blocks_m)

    @property
    def sharers(self) -> int:
        return max(WARPS // self.tasks, 1) if self.layer.to_weights else 1

    @property
    def warps(self) -> int:
        return self.tasks * self.sharers if self.layer.to_weights else max(even_size(self.tasks, WARPS), 4)

    @functools.cached_property
    def stores(self) -> Stores:
        product, layer = self.layer.product, self.layer
        result, phases = product.problem.result, product.phases
        filters, width = min(self.n, layer.filters), self.w * phases[2]
        if result.channels_last:
            axis, held, extent = CHANNEL, math.gcd(2 * self.config.blocks_n, filters, layer.filters, 8), filters
        else:
            axis, held, extent = WIDTH, 2 * self.blocks_m if phases[2] == 1 else 1, width
        lanes = next((count for count in (8, 4, 2) if extent % count == 0 and result.is_aligned([axis], count)), 1)
        fills_sectors = result.channels_last and min(held, lanes) >= 4 and filters % 16 == 0
        if layer.to_weights or fills_sectors or (math.prod(phases) > 1 and self.n < layer.columns):
            lanes = 1 if layer.to_weights else min(held, lanes)
            return Stores(False, lanes, lanes)
        row_pitch = round_up(width * (self.g * filters if result.channels_last else 1), 8) | 8
        plane_pitch = self.d * phases[0] * self.h * phases[1] * row_pitch + 8
        elements = plane_pitch * (1 if result.channels_last else self.g * filters)
        return Stores(
            True, held, lanes, row_pitch, plane_pitch, elements * (4 if product.problem.epilogue.parts else 2)
        )

    @property
    def local_bytes(self) -> int:
        weights = (
            0 if self.layer.to_weights else self.layer.unit_pairs * (32 * self.g * self.n + 8) + self.stores.local_bytes
        )
        return sum(patch.depth * patch.plane_pitch for patch in self.patches.values()) + weights + 256

    def count(self, axis: str) -> int:
        return ceil_div(_extents(self.layer)[axis], getattr(self, axis))

    @property
    def families(self) -> int:
        """The work-groups that own different weights."""
        return self.count("g") * self.count("n")

    @property
    def tiles(self) -> int:
        return self.layer.product.problem.batch * math.prod(map(self.count, "dhw"))


def _extents(layer: Layer) -> dict[str, int]:
    return dict(zip("gndhw", (layer.product.problem.groups, layer.columns, *layer.product.grid), strict=True))


@functools.lru_cache(maxsize=512)
def tile_for(problem: Problem, device: DeviceInfo, config: Config) -> Tile | None:
    """Grows the smallest tile, the most useful axis first, while it fits and leaves work for every compute unit."""
    layer = layer_of(problem)
    units = dict(g=1, n=8 * config.blocks_n, d=1, h=8, w=2 if layer.to_weights else 2 * config.blocks_m)

    def fits(tile: Tile) -> bool:
        return tile.local_bytes <= config.kilobytes * 1024 and tile.warps <= _MOST_WARPS

    tile, extents = Tile(layer, config, **units), _extents(layer)
    if not fits(tile):
        return None
    side_by_side = ceil_div(32, layer.padded) if problem.x.channels_last or problem.y.channels_last else 1
    wishes = [("n", 128), ("w", 8), ("g", side_by_side), ("w", 16), ("d", 2), ("h", 16), ("d", 4), ("w", 32)]
    if not problem.x.channels_last:  # long rows
        wishes.insert(4, ("w", 32))
    for axis, wish in [*wishes, ("h", 32), ("w", 64), ("g", 2 * side_by_side)]:
        larger = replace(tile, **{axis: max(even_size(extents[axis], wish, units[axis]), getattr(tile, axis))})
        if fits(larger) and (axis == "n" or larger.tiles * larger.families >= 2 * device.compute_units):
            tile = larger
    return tile
