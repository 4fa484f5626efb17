"""The three directions as PyTorch operators. Each is bilinear, so its gradients are the other two, to any order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Direction
from faltung.torch.tensors import Geometry, Layout, empty, has_channels_last, layout_of, run

_GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, bool transposed, int[] output_padding, int groups"

_library = torch.library.Library("faltung", "DEF")  # type: ignore[no-untyped-call]
for _schema in (
    f"convolution(Tensor x, Tensor w, Tensor? bias, {_GEOMETRY}) -> Tensor",
    f"data_gradient(Tensor dy, Tensor w, SymInt[] shape, bool channels_last, {_GEOMETRY}) -> Tensor",
    f"weight_gradient(Tensor x, Tensor dy, SymInt[] shape, bool channels_last, {_GEOMETRY}) -> Tensor",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))  # type: ignore[no-untyped-call]
convolution = torch.ops.faltung.convolution.default
data_gradient = torch.ops.faltung.data_gradient.default
weight_gradient = torch.ops.faltung.weight_gradient.default
GRADIENTS = (data_gradient, weight_gradient)


def _hashable(geometry: Sequence[Any]) -> Geometry:
    return Geometry._make(tuple(value) if isinstance(value, list) else value for value in geometry)


def _convolution(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> torch.Tensor:
    return run(FORWARD, (x, w) if bias is None else (x, w, bias), _hashable(geometry))


def _gradient(
    direction: Direction, a: torch.Tensor, b: torch.Tensor, shape: list[int], channels_last: bool, *geometry: Any
) -> torch.Tensor:
    return run(direction, (a, b), _hashable(geometry), (tuple(shape), channels_last))


def _fake_convolution(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> torch.Tensor:
    """PyTorch's own rule gives the shape, since the sizes may be symbols."""
    stride, before, after, *others = geometry
    padded = x.new_empty([*x.shape[:2], *(size + b - a for size, a, b in zip(x.shape[2:], before, after, strict=True))])
    shape = torch.convolution(padded, w, None, stride, before, *others).shape
    return empty(x, shape, has_channels_last(x) or has_channels_last(w))


def _fake_gradient(
    a: torch.Tensor, b: torch.Tensor, shape: list[int], channels_last: bool, *geometry: Any
) -> torch.Tensor:
    return empty(a, shape, channels_last)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b = inputs[:2]
    ctx.geometry, ctx.layouts = _hashable(inputs[-7:]), (layout_of(a), layout_of(b))
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def gradients(
    x: torch.Tensor,
    w: torch.Tensor,
    dy: torch.Tensor,
    wanted: Sequence[bool],
    layouts: Sequence[Layout],
    geometry: Geometry,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    dx = data_gradient(dy, w, *layouts[0], *geometry) if wanted[0] else None
    return dx, weight_gradient(x, dy, *layouts[1], *geometry) if wanted[1] else None


def bias_gradient(dy: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return dy.sum([0, *range(2, dy.dim())], dtype=dtype)


def _convolution_backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, w), wanted = ctx.saved_tensors, ctx.needs_input_grad
    return (
        *gradients(x, w, dy, wanted, ctx.layouts, ctx.geometry),
        bias_gradient(dy) if wanted[2] else None,
        *[None] * 7,
    )


def _data_gradient_backward(ctx: Any, dx: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (dy, w), wanted = ctx.saved_tensors, ctx.needs_input_grad
    of_dy = convolution(dx, w, None, *ctx.geometry) if wanted[0] else None
    return of_dy, weight_gradient(dx, dy, *ctx.layouts[1], *ctx.geometry) if wanted[1] else None, *[None] * 9


def _weight_gradient_backward(ctx: Any, dw: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, dy), wanted = ctx.saved_tensors, ctx.needs_input_grad
    of_x = data_gradient(dy, dw, *ctx.layouts[0], *ctx.geometry) if wanted[0] else None
    return of_x, convolution(x, dw, None, *ctx.geometry) if wanted[1] else None, *[None] * 9


for _operator, _run, _fake, _backward in (
    (convolution, _convolution, _fake_convolution, _convolution_backward),
    (data_gradient, partial(_gradient, BACKWARD_DATA), _fake_gradient, _data_gradient_backward),
    (weight_gradient, partial(_gradient, BACKWARD_WEIGHTS), _fake_gradient, _weight_gradient_backward),
):
    for _key in "CPU", "CUDA":
        _library.impl(_operator, _run, _key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_autograd(_operator, _backward, setup_context=_set_up, lib=_library)
