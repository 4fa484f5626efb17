"""The three directions as PyTorch operators. Each is bilinear, so its gradients are the other two, to any order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.compiler import is_compiling

from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Direction
from faltung.torch.tensors import Geometry, empty, has_channels_last, run

_GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, bool transposed, int[] output_padding, int groups"
_ORDINARY = (torch.Tensor, torch.nn.Parameter)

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


def _save(ctx: Any, a: torch.Tensor, b: torch.Tensor, geometry: Geometry) -> None:
    ctx.geometry, ctx.layouts = geometry, ((a.shape, has_channels_last(a)), (b.shape, has_channels_last(b)))
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _save(ctx, inputs[0], inputs[1], _hashable(inputs[-7:]))


def _are_ordinary(*given: torch.Tensor | None) -> bool:
    """Whether PyTorch's dispatcher has nothing to do for these tensors but to cost time."""
    if is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    for t in given:
        if t is not None and (type(t) not in _ORDINARY or t.is_meta or t.is_neg() or t._is_zerotensor()):
            return False
    return True


def _convolution_backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, w), (of_x, of_w), wanted, geometry = ctx.saved_tensors, ctx.layouts, ctx.needs_input_grad, ctx.geometry
    if not torch.is_grad_enabled() and _are_ordinary(x, w, dy):
        dx = run(BACKWARD_DATA, (dy, w), geometry, of_x) if wanted[0] else None
        dw = run(BACKWARD_WEIGHTS, (x, dy), geometry, of_w) if wanted[1] else None
    else:
        dx = data_gradient(dy, w, *of_x, *geometry) if wanted[0] else None
        dw = weight_gradient(x, dy, *of_w, *geometry) if wanted[1] else None
    return dx, dw, dy.sum([0, *range(2, dy.dim())]) if wanted[2] else None, *[None] * 7


def _data_gradient_backward(ctx: Any, dx: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (dy, w), wanted = ctx.saved_tensors, ctx.needs_input_grad
    of_dy = convolution(dx, w, None, *ctx.geometry) if wanted[0] else None
    return of_dy, weight_gradient(dx, dy, *ctx.layouts[1], *ctx.geometry) if wanted[1] else None, *[None] * 9


def _weight_gradient_backward(ctx: Any, dw: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, dy), wanted = ctx.saved_tensors, ctx.needs_input_grad
    of_x = data_gradient(dy, dw, *ctx.layouts[0], *ctx.geometry) if wanted[0] else None
    return of_x, convolution(x, dw, None, *ctx.geometry) if wanted[1] else None, *[None] * 9


class FaltungConvolution(torch.autograd.Function):
    """`convolution`, past the dispatcher."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry) -> Any:
        _save(ctx, x, w, geometry)
        return run(FORWARD, (x, w) if bias is None else (x, w, bias), geometry)

    backward = staticmethod(_convolution_backward)


def convolve(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry) -> Any:
    if _are_ordinary(x, w, bias):
        return FaltungConvolution.apply(x, w, bias, geometry)  # type: ignore[no-untyped-call]
    return convolution(x, w, bias, *geometry)


for _operator, _run, _fake, _backward in (
    (convolution, _convolution, _fake_convolution, _convolution_backward),
    (data_gradient, partial(_gradient, BACKWARD_DATA), _fake_gradient, _data_gradient_backward),
    (weight_gradient, partial(_gradient, BACKWARD_WEIGHTS), _fake_gradient, _weight_gradient_backward),
):
    for _key in "CPU", "CUDA":
        _library.impl(_operator, _run, _key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_autograd(_operator, _backward, setup_context=_set_up, lib=_library)
