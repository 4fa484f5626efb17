"""Plain tensors in eager mode, past PyTorch's dispatcher. A small network's step waits for the host, so a layer that
has run before costs one lookup, and autocast's copies of its parameters get no nodes of their own in the graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from faltung import settings
from faltung.api.calls import remember
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Direction
from faltung.torch import operators
from faltung.torch.tensors import ALIGNMENT_BYTES, Call, Geometry, allows_tf32, layout_of, prepare

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_layers: dict[object, "_Layer"] = {}
settings.choice_caches.append(_layers)


def is_on() -> bool:
    return not (is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def _strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """None unless the tensor is nothing but its memory, and that is aligned."""
    if type(tensor) not in _PLAIN or tensor.is_neg() or not torch._C._has_storage(tensor):
        return None
    address = tensor.data_ptr()
    return tensor.stride() if address and not address % ALIGNMENT_BYTES else None


class _Layer:
    """The calls for one geometry and one kind of tensors."""

    def __init__(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry) -> None:
        self.geometry, self.layouts = geometry, (layout_of(x), layout_of(w))
        self.types = (x.dtype, w.dtype, None if bias is None else bias.dtype)
        self.convolve = prepare(FORWARD, (x, w.to(x.dtype), *(() if bias is None else (bias,))), geometry)
        self._gradients: dict[object, Call] = {}

    def gradient(self, i: int, direction: Direction, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """That of input i. Autograd has checked all but the strides."""
        key = (i, _strides(a), _strides(b), allows_tf32(a))
        if (call := self._gradients.get(key)) is None:
            if None in key:
                return operators.GRADIENTS[i](a, b, *self.layouts[i], *self.geometry)  # type: ignore[no-any-return]
            call = self._gradients[key] = prepare(direction, (a, b), self.geometry, self.layouts[i], self.types[i])
        return call(a, b)


class FaltungConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, layer: _Layer) -> Any:
        wanted, ctx.layer, ctx.original = ctx.needs_input_grad, layer, None
        if layer.types[0] is not layer.types[1]:
            ctx.original, w = (w, w._version) if wanted[0] and wanted[1] else None, w.to(dtype=layer.types[0])
        ctx.save_for_backward(x if wanted[1] else None, w if wanted[0] else None)
        return layer.convolve(x, w) if bias is None else layer.convolve(x, w, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        (x, w), wanted, layer = ctx.saved_tensors, ctx.needs_input_grad, ctx.layer
        if torch.is_grad_enabled() or not is_on():
            dx, dw = operators.gradients(x, _in_the_graph(w, ctx.original), dy, wanted, layer.layouts, layer.geometry)
        else:
            dx = layer.gradient(0, BACKWARD_DATA, dy, w) if wanted[0] else None
            dw = layer.gradient(1, BACKWARD_WEIGHTS, x, dy) if wanted[1] else None
        return dx, dw, operators.bias_gradient(dy, layer.types[2]) if wanted[2] else None, None


def _in_the_graph(copy: torch.Tensor, original: tuple[torch.Tensor, int] | None) -> torch.Tensor:
    if original is None or not torch.is_grad_enabled():
        return copy
    if original[0]._version != original[1]:
        raise RuntimeError("A convolution's weights were changed in place, but its second gradient needs them.")
    return original[0].to(copy.dtype)


_apply: Any = super(torch.autograd.Function, FaltungConvolution).apply  # without the wrapper for functorch


def convolve(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    may_cast: bool,
    geometry_of: Callable[..., Geometry],
    *options: Any,
) -> torch.Tensor | None:
    """None if the call needs the dispatcher. With `may_cast`, the parameters count as of x's type."""
    of_x, of_w = _strides(x), _strides(w)
    of_bias = () if bias is None else _strides(bias)
    if of_x is None or of_w is None or of_bias is None or list in map(type, options):
        return None
    key: tuple[Any, ...] = (options, may_cast, allows_tf32(x), x.shape, of_x, x.dtype, x.device)
    key += (
        (w.shape, of_w, w.dtype, w.device)
        if bias is None
        else (w.shape, of_w, w.dtype, w.device, bias.shape, of_bias, bias.dtype, bias.device)
    )
    if (layer := _layers.get(key)) is None:
        types = {
            x.dtype,
            *(t.dtype for t in (w, bias) if t is not None and not (may_cast and t.dtype == torch.float32)),
        }
        if len(types) > 1:
            return None
        layer = remember(_layers, key, _Layer(x, w, bias, geometry_of(w.shape[2:], *options)))
    return _apply(x, w, bias, layer)  # type: ignore[no-any-return]
