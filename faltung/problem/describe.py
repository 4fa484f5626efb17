"""From a user's shapes and options to a valid Problem."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from faltung.errors import ArgumentError, DTypeError, ShapeError
from faltung.problem.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, DType, sum_type
from faltung.problem.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Direction, Problem
from faltung.problem.tensor import Tensor, dense_strides

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Layout = str | Sequence[int] | None
"""A name such as "NHWC", the strides in elements in PyTorch's axis order, or None for that order itself."""

MAX_EXTENT = 2**30  # of one spatial axis with its padding: kernels hold coordinates in 32 bits
_MAX_ELEMENTS = 2**56  # of one tensor, so that its bytes and those of its copies count in 64 bits
MAX_INT8_TERMS = (2**31 - 1) // 128**2
_RESULT_TYPES = {
    FLOAT16: (FLOAT16, BFLOAT16, FLOAT32),
    BFLOAT16: (BFLOAT16, FLOAT16, FLOAT32),
    FLOAT32: (FLOAT32, FLOAT16, BFLOAT16),
    FLOAT64: (FLOAT64,),
    INT8: (INT32, INT8, FLOAT32, FLOAT16, BFLOAT16),
}


def axis_letters(rank: int) -> str:
    """The name of PyTorch's own layout: NCW, NCHW or NCDHW."""
    return "NC" + "DHW"[3 - rank :]


def layout_order(name: str, rank: int) -> tuple[int, ...]:
    """PyTorch's axes in the order in which a named layout stores them, slowest first."""
    letters = axis_letters(rank)
    if sorted(name.upper()) != sorted(letters):
        raise ArgumentError(
            f"The layout is {name!r}, but a {rank}-D convolution needs an order of the letters {letters}, "
            f"such as {letters!r} or {'N' + letters[2:] + 'C'!r}."
        )
    return tuple(letters.index(letter) for letter in name.upper())


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} must be made of integers, but holds {value!r}.") from None
    if number < least:
        raise ArgumentError(f"{name} holds {number}, but must be at least {least}.")
    return number


def _entries(name: str, value: Any, count: int, what: str) -> list[Any]:
    entries = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    if len(entries) not in (1, count):
        raise ArgumentError(f"{name} is {value!r}, but must be one value or {count}, {what}.")
    return entries * (count // len(entries))


def _per_axis(name: str, value: PerAxis, rank: int, least: int) -> tuple[int, ...]:
    return tuple(whole_number(name, entry, least) for entry in _entries(name, value, rank, "one per spatial axis"))


@dataclass(frozen=True)
class _Axis:
    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    output_padding: int

    @property
    def window(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def output_size(self, transposed: bool) -> int:
        padding = self.before + self.after
        if transposed:
            return (self.size - 1) * self.stride + self.window - padding + self.output_padding
        return (self.size + padding - self.window) // self.stride + 1


def _padding_pairs(
    padding: Padding, sizes: Sequence[int], windows: Sequence[int], strides: Sequence[int], transposed: bool
) -> list[tuple[int, ...]]:
    if not isinstance(padding, str):
        entries = _entries("padding", padding, len(sizes), "one per spatial axis, each a number or a pair")
        return [
            tuple(whole_number("padding", p, 0) for p in _entries("padding", e, 2, "before and after")) for e in entries
        ]
    if padding == "valid":
        return [(0, 0)] * len(sizes)
    if padding != "same":
        raise ArgumentError(f"padding is {padding!r}. Use 'same', 'valid' or numbers.")
    if transposed:
        raise ArgumentError("padding is 'same', which a transposed convolution does not take. Give numbers.")
    totals = [max(window - 1 - (size - 1) % s, 0) for size, window, s in zip(sizes, windows, strides, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _axes(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    output_padding: PerAxis,
    transposed: bool,
) -> list[_Axis]:
    sizes, taps, rank = x_shape[2:], w_shape[2:], len(w_shape) - 2
    strides, dilations = _per_axis("stride", stride, rank, 1), _per_axis("dilation", dilation, rank, 1)
    extras = _per_axis("output_padding", output_padding, rank, 0)
    windows = [d * (t - 1) + 1 for t, d in zip(taps, dilations, strict=True)]
    pairs = _padding_pairs(padding, sizes, windows, strides, transposed)
    axes = [
        _Axis(sizes[i], taps[i], strides[i], dilations[i], pairs[i][0], pairs[i][1], extras[i]) for i in range(rank)
    ]
    if any(extras) and not transposed:
        raise ArgumentError(f"output_padding is {extras}, but only a transposed convolution takes it.")
    for number, axis in enumerate(axes, start=2):
        where, output = f"Along axis {number} of x {tuple(x_shape)}", axis.output_size(transposed)
        if axis.output_padding >= max(axis.stride, axis.dilation):
            raise ArgumentError(
                f"{where}, output_padding is {axis.output_padding}. "
                f"It must be less than the stride ({axis.stride}) or the dilation ({axis.dilation})."
            )
        if output < 1:
            way_out = "less padding" if transposed else "more padding, a smaller filter or a larger input"
            raise ShapeError(
                f"{where}, {axis.size} elements with padding ({axis.before}, {axis.after}) and a filter that spans "
                f"{axis.window} leave no output. Use {way_out}."
            )
        extent = max(max(axis.size, output) + axis.before + axis.after, axis.stride, axis.dilation)
        if extent > MAX_EXTENT:
            raise ShapeError(f"{where}, the extent with padding, stride and dilation is {extent}. The limit is 2**30.")
    return axes


def _output_channels(x_shape: tuple[int, ...], w_shape: tuple[int, ...], groups: int, transposed: bool) -> int:
    if len(w_shape) not in (3, 4, 5):
        raise ShapeError(f"w has shape {w_shape}, but needs 3, 4 or 5 axes, for a 1-D, 2-D or 3-D convolution.")
    if len(x_shape) != len(w_shape):
        raise ShapeError(f"x has shape {x_shape}, but w has shape {w_shape}, so x needs {len(w_shape)} axes.")
    if 0 in x_shape[1:] + w_shape:
        raise ShapeError(f"x has shape {x_shape} and w has shape {w_shape}, but only the batch may be empty.")
    channels = x_shape[1]
    if channels % groups:
        raise ShapeError(f"x has {channels} channels, which do not divide into {groups} groups.")
    axis, needed = (0, channels) if transposed else (1, channels // groups)
    if w_shape[axis] != needed:
        fitting = (*w_shape[:axis], needed, *w_shape[axis + 1 :])
        regroup = not transposed and channels % w_shape[1] == 0 and w_shape[0] % (channels // w_shape[1]) == 0
        raise ShapeError(
            f"w has shape {w_shape}, but x has {channels} channels in {groups} group{'s' * (groups > 1)}, "
            f"so w.shape[{axis}] must be {needed}. Pass weights of shape {fitting}"
            + (f", or use groups={channels // w_shape[1]}." if regroup else ".")
        )
    if w_shape[0] % groups:
        raise ShapeError(f"w has shape {w_shape}, whose {w_shape[0]} filters do not divide into {groups} groups.")
    return w_shape[1] * groups if transposed else w_shape[0]


def element_type(name: str, value: DTypeLike) -> DType:
    """A supported type from anything that NumPy reads as one."""
    try:
        dtype = np.dtype(value)
    except TypeError:
        raise DTypeError(f"{name} is {value!r}, which is not a type.") from None
    if dtype not in DTYPES:
        raise DTypeError(f"{name} has type {dtype}. Convert it to one of {', '.join(map(str, _RESULT_TYPES))}.")
    return dtype


def result_type(direction: Direction, dtype: DType, out_dtype: DTypeLike | None) -> DType:
    """The type of the result for operands of this type, the default if `out_dtype` is None."""
    if dtype not in _RESULT_TYPES:
        raise DTypeError(
            f"The operands have type {dtype}. Convert them to one of {', '.join(map(str, _RESULT_TYPES))}."
        )
    if dtype == INT8 and direction is not FORWARD:
        raise DTypeError("int8 has no backward convolution: it is forward only. Use a floating-point type.")
    choices = _RESULT_TYPES[dtype]
    chosen = choices[0] if out_dtype is None else element_type("out_dtype", out_dtype)
    if chosen not in choices:
        raise DTypeError(f"out_dtype is {chosen}, but {dtype} operands give one of {', '.join(map(str, choices))}.")
    return chosen


def check_reach(tensor: Tensor) -> None:
    if (reach := max(tensor.size, tensor.span.stop)) > _MAX_ELEMENTS:
        raise ShapeError(f"{tensor.buffer} reaches over {reach} elements. The limit is 2**56.")


def check_ranges(problem: Problem) -> None:
    """Refuse positions and integer sums that could wrap."""
    for tensor in problem.x, problem.w, problem.y:
        check_reach(tensor)
    if sum_type(problem.dtype) == INT32 and problem.terms > MAX_INT8_TERMS:
        raise ShapeError(
            f"Each sum has {problem.terms} int8 products, which could overflow int32. The limit is {MAX_INT8_TERMS}."
        )


def place(buffer: str, dtype: DType, shape: Sequence[int], layout: Layout, groups: int, axis: int) -> Tensor:
    """The tensor of a shape in PyTorch's order, whose `axis` runs over all groups."""
    if layout is None or isinstance(layout, str):
        layout = dense_strides(shape, range(len(shape)) if layout is None else layout_order(layout, len(shape) - 2))
    return Tensor.grouped(buffer, dtype, shape, layout, groups, axis)


def describe(
    direction: Direction,
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    dtype: DTypeLike = FLOAT32,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    x_layout: Layout = None,
    w_layout: Layout = None,
    y_layout: Layout = None,
    out_dtype: DTypeLike | None = None,
    allow_tf32: bool = False,
) -> Problem:
    """The problem on the buffers "x", "w" and "y". Shapes are in PyTorch's order, whatever the layouts."""
    x_shape = tuple(whole_number("The shape of x", size, 0) for size in x_shape)
    w_shape = tuple(whole_number("The shape of w", size, 0) for size in w_shape)
    groups = whole_number("groups", groups, 1)
    channels = _output_channels(x_shape, w_shape, groups, transposed)
    axes = _axes(x_shape, w_shape, stride, padding, dilation, output_padding, transposed)
    y_shape = (x_shape[0], channels, *(axis.output_size(transposed) for axis in axes))
    operands = element_type("The input", dtype)
    types = dict.fromkeys(Direction, operands) | {direction: result_type(direction, operands, out_dtype)}
    all_axes = [_Axis(1, 1, 1, 1, 0, 0, 0)] * (3 - len(axes)) + axes
    problem = Problem(
        direction,
        place("x", types[BACKWARD_DATA], x_shape, x_layout, groups, axis=1),
        place("w", types[BACKWARD_WEIGHTS], w_shape, w_layout, groups, axis=0),
        place("y", types[FORWARD], y_shape, y_layout, groups, axis=1),
        stride=tuple(axis.stride for axis in all_axes),
        padding=tuple(axis.before for axis in all_axes),
        padding_after=tuple(axis.after for axis in all_axes),
        dilation=tuple(axis.dilation if axis.taps > 1 or transposed else 1 for axis in all_axes),
        transposed=bool(transposed),
        allow_tf32=bool(allow_tf32) and operands == FLOAT32,
        rank=len(axes),
    )
    check_ranges(problem)
    return problem
