"""A convolution as matrix products: the host's half of kernels/product.h, which explains the terms."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, round_up
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Problem, Tensor
from faltung.problem.tensor import CHANNEL, DEPTH, GROUP, HEIGHT, ITEM, SPATIAL, WIDTH

PIXEL, TAP, FILTER = "pixel", "tap", "filter"
IMAGE, WEIGHTS, FEATURES = "image", "weights", "features"
OF_THE_FILTER = (*"TRS", *(f"{name}_{axis}" for name in ("STEP", "PHASES", "SKIP", "INVERSE") for axis in "DHW"))
"""Sizes that kernels divide by, and that many layers share."""
_SPANNED_BY = {frozenset((PIXEL, TAP)): IMAGE, frozenset((FILTER, TAP)): WEIGHTS, frozenset((PIXEL, FILTER)): FEATURES}


@dataclass(frozen=True)
class Tiling:
    """How the work is cut: each job takes a tile of rows by columns, and `split_depth` terms."""

    rows: int
    columns: int
    splits: int
    split_depth: int


@dataclass(frozen=True)
class Product:
    """The columns run along the result's fastest axis, so that runs of them are stored together."""

    problem: Problem
    channel_block: int = 1  # above 1, taps hold their channels last, padded to a multiple of this
    pixel_block: int = 1  # each row of the grid is padded to a multiple of this

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        x, w, y = self.problem.x, self.problem.w, self.problem.y
        if self.problem.direction is BACKWARD_DATA:
            return {IMAGE: y, WEIGHTS: w.swap(ITEM, CHANNEL), FEATURES: x}
        return {IMAGE: x, WEIGHTS: w, FEATURES: y}

    def with_tensor(self, name: str, view: Tensor) -> "Product":
        """The product with another view in the place of one of `tensors`."""
        backward = self.problem.direction is BACKWARD_DATA
        if name == WEIGHTS:
            return replace(self, problem=replace(self.problem, w=view.swap(ITEM, CHANNEL) if backward else view))
        problem = replace(self.problem, y=view) if (name == IMAGE) == backward else replace(self.problem, x=view)
        return replace(self, problem=problem)

    @functools.cached_property
    def roles(self) -> tuple[str, str, str]:
        """The axes of the rows, the columns and the depth."""
        if self.problem.direction is BACKWARD_WEIGHTS:
            return (TAP, FILTER, PIXEL) if self.fastest(WEIGHTS) == FILTER else (FILTER, TAP, PIXEL)
        return (PIXEL, FILTER, TAP) if self.fastest(FEATURES) == FILTER else (FILTER, PIXEL, TAP)

    @property
    def operands(self) -> dict[str, tuple[str, str]]:
        """For A and B, the tensor, and its axis that is not the depth."""
        rows, columns, depth = self.roles
        return {name: (_SPANNED_BY[frozenset((axis, depth))], axis) for name, axis in (("A", rows), ("B", columns))}

    @property
    def result(self) -> str:
        return _SPANNED_BY[frozenset(self.roles[:2])]

    @functools.cached_property
    def phases(self) -> tuple[int, ...]:
        return self.problem.stride if self.problem.direction is BACKWARD_DATA else (1, 1, 1)

    @functools.cached_property
    def steps(self) -> tuple[int, ...]:
        """From one pixel to the next, in the image."""
        return (1, 1, 1) if self.problem.direction is BACKWARD_DATA else self.problem.stride

    @functools.cached_property
    def skips(self) -> tuple[int, ...]:
        """From one tap of a phase to the next, in the filter."""
        return tuple(p // math.gcd(p, d) for p, d in zip(self.phases, self.problem.dilation, strict=True))

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        """The pixels of one image in one phase."""
        *others, width = map(ceil_div, self.tensors[FEATURES].spatial, self.phases)
        return (*others, round_up(width, self.pixel_block))

    @functools.cached_property
    def live_phases(self) -> tuple[int, ...]:
        """The phases that lie inside the result. A stride may be larger than it."""
        return tuple(map(min, self.phases, self.tensors[FEATURES].spatial))

    @property
    def parts(self) -> int:
        return self.problem.groups * math.prod(self.live_phases)

    @property
    def padded_channels(self) -> int:
        return round_up(self.tensors[IMAGE].shape[CHANNEL], self.channel_block)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        """The number of rows, of columns, and of terms in the deepest part."""
        sizes = {
            PIXEL: self.problem.batch * math.prod(self.grid),
            TAP: self.padded_channels * math.prod(map(ceil_div, self.problem.filter_size, self.skips)),
            FILTER: self.tensors[WEIGHTS].shape[ITEM],
        }
        return tuple(sizes[axis] for axis in self.roles)

    @property
    def mean_depth(self) -> float:
        """The terms in a part, on average over the phases."""
        if math.prod(self.phases) == 1:
            return self.extents[2]
        return self.padded_channels * math.prod(self.problem.filter_size) / math.prod(self.phases)

    @functools.cached_property
    def channels_last(self) -> bool:
        """Whether the channel is the fastest digit of a tap."""
        return self.channel_block > 1 or self.tensors[IMAGE].channels_last

    def reach(self, axis: int, taps: int | None = None) -> range:
        """The positions in the image that pixel 0 of any phase can meet, with all taps of an axis or the first few."""
        pad, phases = self.problem.padding[axis], self.phases[axis]
        span = ((taps or self.problem.filter_size[axis]) - 1) * self.problem.dilation[axis]
        if self.problem.direction is BACKWARD_DATA:
            return range(ceil_div(pad - span, phases), ceil_div(pad, phases) + 1)
        return range(-pad, span - pad + 1)

    @functools.cached_property
    def reaches(self) -> list[range]:
        return [self.reach(axis) for axis in range(3)]

    @functools.cached_property
    def borders(self) -> tuple[bool, ...]:
        """Per spatial axis, whether some tap falls outside the image."""
        axes = zip(self.reaches, self.grid, self.steps, self.tensors[IMAGE].spatial, strict=True)
        return tuple(reach.start < 0 or reach.stop + (count - 1) * step > size for reach, count, step, size in axes)

    def fastest(self, tensor: str) -> str:
        """The axis of the product along which a tensor's elements lie closest."""
        view = self.tensors[tensor]
        axis = [axis for axis in view.order if axis][-1]
        if tensor == WEIGHTS:
            return FILTER if axis == ITEM else TAP
        return PIXEL if axis != CHANNEL else TAP if tensor == IMAGE else FILTER

    def digits(self, tensor: str, axis: str) -> tuple[int, ...]:
        """The tensor's axes that an axis of the product walks, fastest first, as far as it walks them whole."""
        problem, phased = self.problem, math.prod(self.phases) > 1
        pointwise = math.prod(problem.filter_size) == 1
        if axis == FILTER:
            return (ITEM if tensor == WEIGHTS else CHANNEL,)
        if axis == PIXEL and self.pixel_block > 1:
            return (WIDTH,)
        if axis == PIXEL:
            whole = tensor == FEATURES or (pointwise and math.prod(self.steps) == 1 and not any(problem.padding))
            same_grid = self.tensors[tensor].spatial == self.grid
            return (WIDTH, HEIGHT, DEPTH, ITEM) if whole and same_grid and not phased else ()
        if tensor == IMAGE or phased or self.channel_block > 1:
            return (CHANNEL,) if self.channels_last or pointwise else ()
        return (CHANNEL, WIDTH, HEIGHT, DEPTH) if self.channels_last else (WIDTH, HEIGHT, DEPTH, CHANNEL)

    def is_aligned(self, tensor: str, axis: str, lanes: int) -> bool:
        """Whether each run of `lanes` indices, from a multiple of that on, is one aligned vector of the tensor."""
        return self.tensors[tensor].is_aligned(self.digits(tensor, axis), lanes)

    @functools.cached_property
    def result_run(self) -> int:
        """How many pixels or taps at a time lie evenly spaced in the result and in the epilogue's tensors."""
        digits = self.digits(self.result, TAP if self.result == WEIGHTS else PIXEL)
        return min(tensor.run(digits)[0] for tensor in (self.problem.result, *self.problem.epilogue.tensors.values()))

    @property
    def partials_order(self) -> tuple[int, ...]:
        """For the partial sums of splits, where taps hold their channels last: the columns are adjacent."""
        return (GROUP, ITEM, *SPATIAL, CHANNEL) if self.roles[:2] == (FILTER, TAP) else self.problem.result.order

    def stores_aligned(self, lanes: int) -> bool:
        columns = self.roles[1]
        return self.is_aligned(self.result, columns, lanes) and (columns == FILTER or self.result_run % lanes == 0)

    def jobs(self, tiling: Tiling) -> int:
        rows, columns, _ = self.extents
        return self.parts * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns) * tiling.splits

    def largest_index(self, tiling: Tiling) -> int:
        """The largest index that a kernel forms, beyond the positions in its tensors."""
        return max(self.problem.result.offset + tiling.splits * self.problem.result.size, *self.extents)

    def direction_defines(self) -> dict[str, int | str]:
        return dict(
            OPERAND_TYPE=self.problem.dtype.name,
            BACKWARD=self.problem.direction is BACKWARD_DATA,
            RESULT_IS_WEIGHTS=self.result == WEIGHTS,
        )

    def defines(self) -> dict[str, int | str]:
        defines = self.direction_defines() | dict(zip(("ROW", "COLUMN", "DEPTH"), self.roles, strict=True))
        defines["GRID_OVERHANGS"] = math.prod(self.phases) * self.pixel_block > 1
        defines["IS_ONE_ROW"] = (
            self.problem.batch * math.prod(self.grid[:2]) == 1 == math.prod(self.phases) * self.pixel_block
        )
        # With the filters' tiles first, neighbouring jobs share their part of the image.
        return defines | dict(CHANNELS_LAST=self.channels_last, ROWS_FIRST=self.roles[0] == FILTER)

    def geometry(self) -> dict[str, int]:
        """For kernels/windows.h. C, D, H and W are the image's, and O, P and Q the grid's."""
        problem = self.problem
        shape = (*self.tensors[IMAGE].shape[1:], self.tensors[WEIGHTS].shape[ITEM], *problem.filter_size, *self.grid)
        sizes = dict(zip("NCDHWKTRSOPQ", shape, strict=True))
        strides = zip(problem.dilation, self.phases, self.skips, strict=True)
        per_axis = dict(
            STEP=self.steps,
            PAD=problem.padding,
            DILATION=problem.dilation,
            PHASES=self.phases,
            LIVE_PHASES=self.live_phases,
            SKIP=self.skips,
            INVERSE=tuple(pow(dilation * skip // phases, -1, skip) for dilation, phases, skip in strides),
            RESULT=problem.result.spatial,
        )
        return sizes | {
            f"{name}_{axis}": values[i] for name, values in per_axis.items() for i, axis in enumerate("DHW")
        }

    def sizes(self, tiling: Tiling) -> dict[str, int]:
        problem, (rows, columns, _) = self.problem, self.extents
        return self.geometry() | dict(
            C_PADDED=self.padded_channels,
            RESULT_RUN=max(self.result_run, 1),
            ROW_TILES=ceil_div(rows, tiling.rows),
            COLUMN_TILES=ceil_div(columns, tiling.columns),
            SPLITS=tiling.splits,
            SPLIT_DEPTH=tiling.split_depth,
            SPLIT_STRIDE=len(problem.result.span) if tiling.splits > 1 else 0,
        )


def spans(problem: Problem) -> list[int]:
    """Per axis, from the first tap to the last."""
    return [(taps - 1) * dilation for taps, dilation in zip(problem.filter_size, problem.dilation, strict=True)]


def is_pointwise(row: Problem) -> bool:
    """Whether the problem is a 1x1 layer on single rows, each of whose pixels meets its own."""
    is_plain = math.prod(row.filter_size + row.stride) == 1 and not any(row.padding)
    return is_plain and row.x.spatial == row.y.spatial and row.x.spatial[:2] == (1, 1)


def reversed_filter(problem: Problem) -> Problem:
    """With stride 1, x and y can change places, if the filter is flipped and its channels are exchanged."""
    w = problem.w.swap(ITEM, CHANNEL)
    for axis in SPATIAL:
        w = w.take(axis, range(w.shape[axis])[::-1])
    padding = tuple(span - pad for span, pad in zip(spans(problem), problem.padding, strict=True))
    return replace(problem, x=problem.y, w=w, y=problem.x, padding=padding)


def without_data_gradient(problem: Problem) -> Problem:
    """For stride 1."""
    return replace(reversed_filter(problem), direction=FORWARD) if problem.direction is BACKWARD_DATA else problem


def flattened(tensor: Tensor, axes: tuple[int, ...] = (WIDTH, HEIGHT, DEPTH)) -> Tensor:
    """With these axes, over which it must be even, as one row."""
    length, step, _ = tensor.run(axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
    return replace(tensor, shape=(*shape[:WIDTH], length), strides=(*tensor.strides[:WIDTH], step))


def can_join(problem: Problem, axes: tuple[int, ...]) -> bool:
    """Whether the filter does nothing along these axes, fastest first, and the pixels keep one step over them."""
    for axis in (axis for axis in axes if axis != ITEM):
        is_idle = (problem.w.shape[axis], problem.stride[axis - DEPTH], problem.padding[axis - DEPTH]) == (1, 1, 0)
        if not is_idle or problem.x.shape[axis] != problem.y.shape[axis]:
            return False
    fused = () if problem.direction is BACKWARD_WEIGHTS else problem.epilogue.tensors.values()
    return all(t.is_even(axes) for t in (problem.x, problem.y, *fused)) and problem.x.run(axes)[0] <= 2**30


def with_pixels_viewed(problem: Problem, view: Callable[[Tensor], Tensor]) -> Problem:
    epilogue = problem.epilogue if problem.direction is BACKWARD_WEIGHTS else problem.epilogue.viewed(view)
    return replace(problem, x=view(problem.x), y=view(problem.y), epilogue=epilogue)


def as_one_row(problem: Problem, most_axes: int = 4) -> Problem:
    """With the axes along which the filter does nothing made part of the width, as far as the tensors allow."""
    for count in range(most_axes, 1, -1):
        if can_join(problem, axes := (WIDTH, HEIGHT, DEPTH, ITEM)[:count]):
            return with_pixels_viewed(problem, functools.partial(flattened, axes=axes))
    return problem


@functools.lru_cache(maxsize=64)
def product_of(problem: Problem, channel_block: int = 1) -> Product:
    """The same object each time, with what it has worked out."""
    return Product(problem, channel_block)
