"""The three directions as PyTorch operators. Each is bilinear, so its gradients are the other two, to any order."""

from collections.abc import Sequence
from typing import Any

import torch

import faltung
from faltung.api.calls import remember
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD
from faltung.torch import tensors

Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], bool, Sequence[int], int]
_GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, bool transposed, int[] output_padding, int groups"
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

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


def _has_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() in _FORMATS and bool(tensor.stride(1) == 1) and not tensor.is_contiguous()


def _empty(like: torch.Tensor, shape: Sequence[int], channels_last: bool) -> torch.Tensor:
    memory_format = _FORMATS[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


def _options(geometry: Geometry) -> dict[str, Any]:
    stride, before, after, dilation, transposed, output_padding, groups = geometry
    options = dict(stride=tuple(stride), padding=tuple(zip(before, after, strict=True)), dilation=tuple(dilation))
    return options | dict(transposed=transposed, output_padding=tuple(output_padding), groups=groups)


_shapes: dict[object, tuple[int, ...]] = {}


def _convolution(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> torch.Tensor:
    options = _options(geometry)
    key = (x.shape, w.shape, *options.values())
    shape = _shapes.get(key) or remember(_shapes, key, faltung.output_shape(x.shape, w.shape, **options))
    y = _empty(x, shape, _has_channels_last(x) or _has_channels_last(w))
    tensors.run(FORWARD, {"x": x, "w": w, "out": y, **({} if bias is None else {"bias": bias})}, options)
    return y


def _data_gradient(
    dy: torch.Tensor, w: torch.Tensor, shape: list[int], channels_last: bool, *geometry: Any
) -> torch.Tensor:
    dx = _empty(dy, shape, channels_last)
    tensors.run(BACKWARD_DATA, {"y": dy, "w": w, "out": dx}, _options(geometry) | {"shape": tuple(shape)})
    return dx


def _weight_gradient(
    x: torch.Tensor, dy: torch.Tensor, shape: list[int], channels_last: bool, *geometry: Any
) -> torch.Tensor:
    dw = _empty(x, shape, channels_last)
    tensors.run(BACKWARD_WEIGHTS, {"x": x, "y": dy, "out": dw}, _options(geometry) | {"shape": tuple(shape)})
    return dw


def _fake_convolution(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> torch.Tensor:
    """PyTorch's own rule gives the shape, since the sizes may be symbols."""
    stride, before, after, *others = geometry
    padded = x.new_empty([*x.shape[:2], *(size + b - a for size, a, b in zip(x.shape[2:], before, after, strict=True))])
    shape = torch.convolution(padded, w, None, stride, before, *others).shape
    return _empty(x, shape, _has_channels_last(x) or _has_channels_last(w))


def _fake_gradient(
    a: torch.Tensor, b: torch.Tensor, shape: list[int], channels_last: bool, *geometry: Any
) -> torch.Tensor:
    return _empty(a, shape, channels_last)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, b = inputs[:2]
    ctx.geometry, ctx.layouts = inputs[-7:], [(tensor.shape, _has_channels_last(tensor)) for tensor in (a, b)]
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _are_ordinary(*given: torch.Tensor | None) -> bool:
    """Whether PyTorch's dispatcher has nothing to do for these tensors but to cost time."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return False
    return all(
        t is None or (type(t) in _ORDINARY and not (t.is_meta or t.is_neg() or t._is_zerotensor())) for t in given
    )


def _convolution_backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, w), (of_x, of_w), wanted = ctx.saved_tensors, ctx.layouts, ctx.needs_input_grad
    is_direct = not torch.is_grad_enabled() and _are_ordinary(x, w, dy)
    dx = (_data_gradient if is_direct else data_gradient)(dy, w, *of_x, *ctx.geometry) if wanted[0] else None
    dw = (_weight_gradient if is_direct else weight_gradient)(x, dy, *of_w, *ctx.geometry) if wanted[1] else None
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
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        y = _convolution(*inputs)
        _save(ctx, inputs, y)
        return y

    backward = staticmethod(_convolution_backward)


def convolve(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> torch.Tensor:
    run: Any = FaltungConvolution.apply if _are_ordinary(x, w, bias) else convolution
    y: torch.Tensor = run(x, w, bias, *geometry)
    return y


for _operator, _run, _fake, _backward in (
    (convolution, _convolution, _fake_convolution, _convolution_backward),
    (data_gradient, _data_gradient, _fake_gradient, _data_gradient_backward),
    (weight_gradient, _weight_gradient, _fake_gradient, _weight_gradient_backward),
):
    for _key in "CPU", "CUDA":
        _library.impl(_operator, _run, _key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_autograd(_operator, _backward, setup_context=_save, lib=_library)
