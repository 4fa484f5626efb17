"""The operations. Shapes and meanings are PyTorch's; docs/api.md describes the keywords that they share."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Unpack

import numpy as np

from faltung.api import calls, problems
from faltung.api.arrays import View
from faltung.api.keywords import AnyArray, Keywords, KeywordsWithBias
from faltung.problem import FLOAT32
from faltung.problem.describe import Padding, PerAxis, whole_number
from faltung.problem.tensor import dense_strides

handler: ContextVar[Callable[[calls.Job], Any]] = ContextVar("handler", default=calls.run)
"""What an operation does with its job. `find` and `plan` take the job instead of running it."""

_FORWARD, _BACKWARD_DATA, _BACKWARD_WEIGHTS = problems.BUILDERS.values()


def _geometry(
    stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int, transposed: bool, output_padding: PerAxis
) -> dict[str, Any]:
    return {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "transposed": transposed,
        "output_padding": output_padding,
    }


def conv(
    x: AnyArray,
    w: AnyArray,
    bias: AnyArray = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    **keywords: Unpack[Keywords],
) -> AnyArray:
    """y (N, K, ...) from x (N, C, ...) and w (K, C / groups, ...), in 1-D, 2-D or 3-D by the rank of w.

    The result is activation(alpha * convolution + bias + beta * residual), rounded once.
    """
    options = _geometry(stride, padding, dilation, groups, False, 0)
    return handler.get()(calls.unpack(_FORWARD, {"x": x, "w": w}, options, {"bias": bias, **keywords}))


def conv_transpose(
    x: AnyArray,
    w: AnyArray,
    bias: AnyArray = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    **keywords: Unpack[Keywords],
) -> AnyArray:
    """The transposed convolution of x (N, C, ...) with w (C, K / groups, ...)."""
    options = _geometry(stride, padding, dilation, groups, True, output_padding)
    return handler.get()(calls.unpack(_FORWARD, {"x": x, "w": w}, options, {"bias": bias, **keywords}))


def conv_backward_data(
    dy: AnyArray,
    w: AnyArray,
    x_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    **keywords: Unpack[KeywordsWithBias],
) -> AnyArray:
    """The gradient of x, for `conv` or, with `transposed`, for `conv_transpose` with the same options."""
    options = _geometry(stride, padding, dilation, groups, transposed, output_padding) | {"shape": x_shape}
    return handler.get()(calls.unpack(_BACKWARD_DATA, {"y": dy, "w": w}, options, dict(keywords)))


def conv_backward_weights(
    x: AnyArray,
    dy: AnyArray,
    w_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    **keywords: Unpack[KeywordsWithBias],
) -> AnyArray:
    """The gradient of w, for `conv` or, with `transposed`, for `conv_transpose` with the same options."""
    options = _geometry(stride, padding, dilation, groups, transposed, output_padding) | {"shape": w_shape}
    return handler.get()(calls.unpack(_BACKWARD_WEIGHTS, {"x": x, "y": dy}, options, dict(keywords)))


def conv_backward_bias(dy: AnyArray, **keywords: Unpack[KeywordsWithBias]) -> AnyArray:
    """The gradient of the bias: dy (N, K, ...) summed over all axes but K."""
    return handler.get()(calls.unpack(problems.bias, {"y": dy}, {}, dict(keywords)))


def matmul(a: AnyArray, b: AnyArray, **keywords: Unpack[KeywordsWithBias]) -> AnyArray:
    """a (..., m, k) @ b (..., k, n), with the leading axes broadcast. The channels of the epilogue are the columns."""
    job = calls.unpack(problems.matmul, {"x": a, "w": b}, {}, dict(keywords))
    if not job.on_queue and len(batch := problems.batch_shape(job.arrays["x"].shape, job.arrays["w"].shape)) > 1:
        for name in ("x", "w"):  # a copy, but only where the batch axes do not merge into one
            matrix = job.arrays[name].shape[-2:]
            merged = np.broadcast_to(job.arrays[name], batch + matrix).reshape(np.prod(batch), *matrix)
            job.arrays[name] = merged.reshape(batch + matrix)
    return handler.get()(job)


def output_shape(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    layout: str | Sequence[str] | None = None,
) -> tuple[int, ...]:
    """The shape of y, without touching a device."""
    views = {}
    for name, given in ("x", x_shape), ("w", w_shape):
        shape = tuple(whole_number(f"{name}_shape", size, 0) for size in given)
        views[name] = View(FLOAT32, shape, dense_strides(shape, range(len(shape))))
    options = _geometry(stride, padding, dilation, groups, transposed, output_padding) | {"layout": layout}
    return _FORWARD(views, options)[1].shape
