"""From the views of a call's arrays, and its options, to a problem and the view of its result."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from faltung.api.arrays import View
from faltung.errors import ArgumentError, DTypeError, ShapeError
from faltung.problem import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FLOAT32,
    FLOAT64,
    FORWARD,
    INT8,
    INT32,
    Direction,
    DType,
    Epilogue,
    Problem,
    Tensor,
    describe,
)
from faltung.problem.bias import bias_gradient
from faltung.problem.describe import axis_letters, element_type, layout_order, result_type, whole_number
from faltung.problem.matmul import describe_matmul
from faltung.problem.tensor import dense_strides

Views = Mapping[str, View]
Options = Mapping[str, Any]
_RESULT = {FORWARD: "y", BACKWARD_DATA: "x", BACKWARD_WEIGHTS: "w"}


@dataclass(frozen=True)
class _Axes:
    """`order` lists PyTorch's axes as a user's array has them. The batch may be absent."""

    order: tuple[int, ...]
    count: int

    def plain(self, values: Sequence[int], missing: int) -> tuple[int, ...]:
        return tuple(values[self.order.index(axis)] if axis in self.order else missing for axis in range(self.count))

    def user(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(values[axis] for axis in self.order)


def _layouts(layout: Any, rank: int, batched: bool) -> dict[str, _Axes]:
    names = [layout] * 3 if layout is None or isinstance(layout, str) else layout
    if (
        not isinstance(names, list | tuple)
        or len(names) != 3
        or not all(isinstance(name, str | None) for name in names)
    ):
        raise ArgumentError(f"layout is {layout!r}, but must be a name such as 'NHWC', or one each for x, w and y.")
    orders = (layout_order(name or axis_letters(rank), rank) for name in names)
    return {
        buffer: _Axes(tuple(axis for axis in order if axis or batched or buffer == "w"), rank + 2)
        for buffer, order in zip("xwy", orders, strict=True)
    }


def _operand_type(views: Mapping[str, View]) -> DType:
    (first, a), (second, b) = views.items()
    if a.dtype != b.dtype:
        raise DTypeError(f"{first} has type {a.dtype}, but {second} has type {b.dtype}. Convert one to the other's.")
    return a.dtype


def _out_dtype(views: Views, options: Options) -> Any:
    wanted = options.get("out_dtype")
    if "out" in views and wanted is not None and element_type("out_dtype", wanted) != views["out"].dtype:
        raise DTypeError(f"out has type {views['out'].dtype}, but out_dtype is {np.dtype(wanted)}.")
    return views["out"].dtype if "out" in views else wanted


def _result_view(views: Views, dtype: DType, shape: tuple[int, ...], order: Sequence[int]) -> View:
    if "out" in views and views["out"].shape != shape:
        raise ShapeError(f"out has shape {views['out'].shape}, but the result has shape {shape}.")
    return views.get("out") or View(dtype, shape, dense_strides(shape, order))


def _broadcast(name: str, view: View, shape: tuple[int, ...]) -> View:
    if len(view.shape) != len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(view.shape, shape, strict=True)
    ):
        raise ShapeError(f"{name} has shape {view.shape}, but needs the result's, {shape}, with any axis cut to 1.")
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return replace(view, shape=shape, strides=strides)


def _number(name: str, value: Any) -> float:
    if isinstance(value, str | bytes) or np.iscomplexobj(value) or not hasattr(value, "__float__"):
        raise DTypeError(f"{name} holds {value!r}, which is not a real number.")
    return float(value)


def _with_epilogue(
    problem: Problem, views: Views, options: Options, channels: int, residual: Tensor | None, is_shared: bool = False
) -> Problem:
    """Per-channel values run over all groups, unless they are shared by them."""
    types = {problem.dtype, problem.result.dtype, FLOAT32, *((INT32, FLOAT64) if problem.dtype == INT8 else ())}
    for buffer, name in ("scale", "alpha"), ("bias", "bias"), ("residual", "residual"):
        if buffer in views and views[buffer].dtype not in types:
            choices = " or ".join(sorted(map(str, types)))
            raise DTypeError(f"{name} has type {views[buffer].dtype}. With {problem.dtype} operands, use {choices}.")

    def per_channel(buffer: str, name: str) -> Tensor | None:
        if (view := views.get(buffer)) is None:
            return None
        if view.shape != (channels,):
            raise ShapeError(f"{name} has shape {view.shape}, but needs one value for each channel: ({channels},).")
        tensor = problem.per_channel(buffer, view.dtype, view.strides[0])
        if is_shared:
            tensor = replace(tensor, strides=(0, *tensor.strides[1:]))
        return replace(tensor, offset=view.offset)

    arguments = options.get("activation_args", ())
    epilogue = Epilogue(
        _number("alpha", options.get("alpha", 1)),
        per_channel("scale", "alpha"),
        per_channel("bias", "bias"),
        residual,
        _number("beta", options.get("beta", 1)),
        "identity" if options.get("activation") is None else str(options["activation"]),
        tuple(_number("activation_args", value) for value in (arguments if np.iterable(arguments) else [arguments])),
    )
    return replace(problem, epilogue=epilogue)


def _shape(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) and not (isinstance(value, np.ndarray) and value.ndim == 1):
        raise DTypeError(f"{name} must be a shape, such as a tuple of integers, but is of type {type(value).__name__}.")
    return tuple(whole_number(name, size, 0) for size in value)


def _memory_order(leader: Tensor, axes: _Axes, options: Options) -> list[int]:
    """The result's axes, slowest first: channels last or first as in the leading operand, if that can be told."""
    is_clear = leader.shape[0] * leader.shape[2] > 1 and math.prod(leader.spatial) > 1
    if not is_clear or not isinstance(options.get("layout"), str | None) or axes.order[-1] == 0:
        return list(range(len(axes.order)))
    plain = (0, *range(2, axes.count), 1) if leader.channels_last else range(axes.count)
    return [axes.order.index(axis) for axis in plain if axis in axes.order]


def convolution(direction: Direction, views: Views, options: Options) -> tuple[Problem, View]:
    """`views` holds the two operands under the names x, w and y, and the options the shape of a gradient."""
    result, groups = _RESULT[direction], options["groups"]
    names = {"x": "x", "w": "w", "y": "dy"}
    operands = {buffer: views[buffer] for buffer in "xwy" if buffer != result}
    shapes = {buffer: view.shape for buffer, view in operands.items()}
    if direction is not FORWARD:
        shapes[result] = _shape(f"{result}_shape", options["shape"])
    rank = len(shapes["w"]) - 2
    if rank not in (1, 2, 3):
        raise ShapeError(f"w has shape {shapes['w']}, but needs 3, 4 or 5 axes, for a 1-D, 2-D or 3-D convolution.")
    if len(shapes["x"]) - rank not in (1, 2):
        raise ShapeError(
            f"x has shape {shapes['x']}, but w has shape {shapes['w']}, so x needs {rank + 1} or {rank + 2} axes."
        )
    axes = _layouts(options.get("layout"), rank, batched=len(shapes["x"]) == rank + 2)
    problem = describe(
        direction,
        axes["x"].plain(shapes["x"], 1),
        axes["w"].plain(shapes["w"], 1),
        _operand_type({names[buffer]: view for buffer, view in operands.items()}),
        **{name: options[name] for name in ("stride", "padding", "dilation", "groups", "transposed", "output_padding")},
        out_dtype=_out_dtype(views, options),
        allow_tf32=options.get("allow_tf32", False),
    )
    y_shape = axes["y"].user(problem.plain_shape(problem.y))
    if shapes.setdefault("y", y_shape) != y_shape:
        raise ShapeError(
            f"dy has shape {shapes['y']}, but x {shapes['x']} and w {shapes['w']} give a y of shape {y_shape}."
        )

    def tensor(buffer: str, like: str, view: View) -> Tensor:
        shape, strides = axes[like].plain(view.shape, 1), axes[like].plain(view.strides, 0)
        return replace(Tensor.grouped(buffer, view.dtype, shape, strides, groups, int(like != "w")), offset=view.offset)

    tensors = {buffer: tensor(buffer, buffer, view) for buffer, view in operands.items()}
    order = _memory_order(tensors["y" if result == "x" else "x"], axes[result], options)
    out = _result_view(views, problem.result.dtype, shapes[result], order)
    tensors[result] = tensor(result, result, out)
    problem = replace(problem, x=tensors["x"], w=tensors["w"], y=tensors["y"])
    residual = None
    if "residual" in views:
        residual = tensor("residual", result, _broadcast("residual", views["residual"], out.shape))
    channels = problem.plain_shape(problem.result)[int(result != "w")]
    return _with_epilogue(problem, views, options, channels, residual), out


BUILDERS = {direction: functools.partial(convolution, direction) for direction in Direction}


def bias(views: Views, options: Options) -> tuple[Problem, View]:
    dy = views["y"]
    if not 3 <= len(dy.shape) <= 5:
        raise ShapeError(f"dy has shape {dy.shape}, but needs 3, 4 or 5 axes. Without a batch axis, pass dy[None].")
    axes = _layouts(options.get("layout"), len(dy.shape) - 2, batched=True)["y"]
    shape = axes.plain(dy.shape, 1)
    if 0 in shape[1:]:
        raise ShapeError(f"dy has shape {dy.shape}, but only the batch may be empty.")
    dtype = result_type(BACKWARD_WEIGHTS, dy.dtype, _out_dtype(views, options))
    out = _result_view(views, dtype, shape[1:2], [0])
    gradient = replace(Tensor.grouped("y", dy.dtype, shape, axes.plain(dy.strides, 0), 1, 1), offset=dy.offset)
    problem = bias_gradient(gradient, len(shape) - 2, dtype)

    def vector(buffer: str, view: View) -> Tensor:
        return replace(problem.per_channel(buffer, view.dtype, view.strides[0]), offset=view.offset)

    residual = vector("residual", _broadcast("residual", views["residual"], out.shape)) if "residual" in views else None
    return _with_epilogue(replace(problem, w=vector("w", out)), views, options, shape[1], residual), out


def _batch_strides(name: str, view: View, batch: tuple[int, ...]) -> tuple[int, ...]:
    """Between matrices, rows and columns, once the batch axes are merged."""
    missing = len(batch) + 2 - len(view.shape)
    padded = replace(view, shape=(1,) * missing + view.shape, strides=(0,) * missing + view.strides)
    *strides, rows, columns = _broadcast(name, padded, (*batch, *view.shape[-2:])).strides
    axes = [(size, stride) for size, stride in zip(batch, strides, strict=True) if size > 1]
    if math.prod(batch) and any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        raise ShapeError(
            f"The batch axes of {name}, {batch} with strides {strides}, do not merge into one. Copy it first."
        )
    return axes[-1][1] if axes else 0, rows, columns


def batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
        raise ShapeError(f"a has shape {a} and b has shape {b}, but matmul needs (..., m, k) and (..., k, n).")
    try:
        return np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ShapeError(f"a has shape {a} and b has shape {b}, whose batch axes do not broadcast.") from None


def matmul(views: Views, options: Options) -> tuple[Problem, View]:
    a, b = views["x"], views["w"]
    batch, dtype = batch_shape(a.shape, b.shape), _operand_type({"a": a, "b": b})
    shape = (*batch, a.shape[-2], b.shape[-1])
    out = _result_view(views, result_type(FORWARD, dtype, _out_dtype(views, options)), shape, range(len(shape)))

    def with_result(name: str, result: View) -> Problem:
        return describe_matmul(
            math.prod(batch),
            a.shape[-2],
            a.shape[-1],
            b.shape[-1],
            dtype,
            a_strides=_batch_strides("a", a, batch),
            b_strides=_batch_strides("b", b, batch),
            c_strides=_batch_strides(name, result, batch),
            out_dtype=out.dtype,
            allow_tf32=options.get("allow_tf32", False),
        )

    problem, residual = with_result("out", out), None
    if view := views.get("residual"):
        like_result = with_result("residual", _broadcast("residual", view, shape)).y
        residual = replace(like_result, buffer="residual", dtype=view.dtype, offset=view.offset)
    x, w, y = (replace(t, offset=v.offset) for t, v in zip((problem.x, problem.w, problem.y), (a, b, out), strict=True))
    return _with_epilogue(replace(problem, x=x, w=w, y=y), views, options, b.shape[-1], residual, is_shared=True), out
