"""A layer as the patch kernels on tensor cores see it: the host's half of kernels/fragments.h."""

import functools
import math
from dataclasses import dataclass

from faltung.kernels.macros import ceil_div, round_up
from faltung.problem import BACKWARD_WEIGHTS, Problem, Tensor
from faltung.problem.tensor import CHANNEL, DEPTH, HEIGHT, ITEM, WIDTH
from faltung.solvers.groups import can_merge_groups, with_merged_groups
from faltung.solvers.product import FEATURES, IMAGE, Product, can_join, flattened, product_of, with_pixels_viewed

_MERGED_WIDTH = 16  # channels, which fill a fragment, and a sector of the result


@dataclass(frozen=True, eq=False)
class Layer:
    """The product with its groups merged, and its window."""

    product: Product
    merged: int
    padded: int
    filters: int
    gaps: tuple[int, ...]
    window: tuple[int, ...]

    @functools.cached_property
    def to_weights(self) -> bool:
        return self.product.problem.direction is BACKWARD_WEIGHTS

    @functools.cached_property
    def pairs(self) -> int:
        return ceil_div(math.prod(self.window[:2]) * ceil_div(self.padded, 8), 2)

    @functools.cached_property
    def slides(self) -> int:
        return ceil_div(self.window[2], 2 if self.padded == 4 else 1)

    @functools.cached_property
    def columns(self) -> int:
        return self.filters * math.prod(self.product.phases)

    @functools.cached_property
    def extents(self) -> dict[str, int]:
        """Groups, columns, and pixels in depth, height and width."""
        return dict(zip("gndhw", (self.product.problem.groups, self.columns, *self.product.grid), strict=True))

    @functools.cached_property
    def fragments(self) -> list[int]:
        """The different ones that a pair of strands has, by the pixels in a run."""
        step, gap = self.product.steps[2], 2 if self.padded == 4 else self.gaps[2]
        return [len({i * step + s * gap for i in range(run) for s in range(self.slides)}) for run in range(9)]


def _stacked(tensor: Tensor, axis: int) -> Tensor:
    return flattened(tensor.swap(axis, WIDTH), (WIDTH, ITEM)).swap(axis, WIDTH)


def _with_batch_as_pixels(problem: Problem) -> Problem:
    """Tiles take in several images if those are stacked along a height or depth in which the filter does nothing."""
    for axis in HEIGHT, DEPTH:
        if can_join(problem, (axis, ITEM)):
            return with_pixels_viewed(problem, functools.partial(_stacked, axis=axis))
    return problem


@functools.lru_cache(maxsize=64)
def layer_of(problem: Problem) -> Layer:
    widest = max(problem.w.shape[ITEM], problem.w.shape[CHANNEL])
    counts = range(1, _MERGED_WIDTH // widest + 1) if can_merge_groups(problem) else ()
    merged = max((count for count in counts if problem.groups % count == 0), default=1)
    product = product_of(_with_batch_as_pixels(with_merged_groups(problem, merged)))
    channels, filters = (product.tensors[name].shape[CHANNEL] for name in (IMAGE, FEATURES))
    gaps = tuple(1 if phases > 1 else gap for phases, gap in zip(product.phases, problem.dilation, strict=True))
    window = tuple(len(reach[::gap]) for reach, gap in zip(product.reaches, gaps, strict=True))
    pairs_taps = channels <= 4 and product.problem.groups == 1 and product.steps[2] % 2 == 0 and gaps[2] == 1
    return Layer(product, merged, 4 if pairs_taps else round_up(channels, 8), filters, gaps, window)
