"""Plain tensors in eager mode, past PyTorch's dispatcher. A small network's step waits for the host, so a layer that
has run before costs one lookup, and autocast's copies of its parameters get no nodes of their own in the graph.
"""

from itertools import compress
from typing import Any

import torch
from torch.compiler import is_compiling

from faltung import settings
from faltung.api.calls import remember
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD
from faltung.torch import operators
from faltung.torch.tensors import ALIGNMENT_BYTES, GUARDS, Call, Geometry, allows_tf32, layout_of, prepare

Tensors = tuple[torch.Tensor, ...]
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_count_modes = torch._C._len_torch_dispatch_stack
_MOST_KINDS = 32  # of tensors, for one geometry
_layers: dict[object, tuple["_Layer", ...]] = {}
settings.choice_caches.append(_layers)


def _are_plain(tensors: Tensors) -> bool:
    """Whether they are distinct, aligned and nothing but their memory, and no mode of PyTorch wants to see them."""
    if is_compiling() or _count_modes() or torch._C._are_functorch_transforms_active():
        return False
    if any(type(t) not in _PLAIN or t.is_neg() or not torch._C._has_storage(t) for t in tensors):
        return False
    is_aligned = all(t.data_ptr() and not t.data_ptr() % ALIGNMENT_BYTES for t in tensors)
    return is_aligned and len(set(map(id, tensors))) == len(tensors)


class _Kind:
    """Plain tensors like these, under the same modes and switches. torch.compile's guard checks most of that."""

    def __init__(self, tensors: Tensors) -> None:
        self._guard = GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._tf32 = allows_tf32(tensors[0]) if tensors[0].dtype == torch.float32 else None

    def takes(self, tensors: Tensors) -> bool:
        if _count_modes() or not self._guard(*tensors):
            return False
        for tensor in tensors:
            if not (address := tensor.data_ptr()) or address % ALIGNMENT_BYTES:
                return False
        return self._tf32 is None or self._tf32 is allows_tf32(tensors[0])


class _Layer(_Kind):
    """The calls for one geometry and one kind of x, w and bias."""

    def __init__(self, tensors: Tensors, geometry: Geometry, autocast: str | None) -> None:
        super().__init__(tensors)
        x, w, *bias = tensors
        self.geometry, self.layouts, self.autocast = geometry, (layout_of(x), layout_of(w)), autocast
        self.types = [tensor.dtype for tensor in tensors]
        self.convolve = prepare(FORWARD, (x, w.to(x.dtype), *bias), geometry)
        self.gradients: tuple[_Gradients, ...] = ()


class _Gradients(_Kind):
    """The calls for one kind of dy and saved tensors. x is saved for w's gradient, and w for x's."""

    def __init__(self, layer: _Layer, dy: torch.Tensor, saved: Tensors, wanted: tuple[bool, ...]) -> None:
        super().__init__((dy, *saved))
        self.wanted = wanted
        self.of_x: Call | None = None
        self.of_w: Call | None = None
        if wanted[0]:
            self.of_x = prepare(BACKWARD_DATA, (dy, saved[-1]), layer.geometry, layer.layouts[0])
        if wanted[1]:
            self.of_w = prepare(BACKWARD_WEIGHTS, (saved[0], dy), layer.geometry, layer.layouts[1], layer.types[1])


def _gradients_for(layer: _Layer, dy: torch.Tensor, saved: Tensors, wanted: tuple[bool, ...]) -> _Gradients | None:
    tensors = (dy, *saved)
    for known in layer.gradients:
        if known.wanted == wanted and known.takes(tensors):
            return known
    if not _are_plain(tensors):
        return None
    layer.gradients = (new := _Gradients(layer, dy, saved, wanted), *layer.gradients[:_MOST_KINDS])
    return new


class FaltungConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, layer: _Layer) -> Any:
        wanted, ctx.layer, ctx.original = ctx.needs_input_grad, layer, None
        if layer.types[0] is not layer.types[1]:
            ctx.original, w = (w, w._version) if wanted[0] and wanted[1] else None, w.to(dtype=layer.types[0])
        ctx.save_for_backward(*compress((x, w), (wanted[1], wanted[0])))
        return layer.convolve(x, w) if bias is None else layer.convolve(x, w, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        saved, wanted, layer, dx, dw = ctx.saved_tensors, ctx.needs_input_grad, ctx.layer, None, None
        if not (torch.is_grad_enabled() or is_compiling()) and (calls := _gradients_for(layer, dy, saved, wanted)):
            dx, dw = calls.of_x and calls.of_x(dy, saved[-1]), calls.of_w and calls.of_w(saved[0], dy)
        elif saved:
            w = _in_the_graph(saved[-1], ctx.original)
            dx, dw = operators.gradients(saved[0], w, dy, wanted, layer.layouts, layer.geometry)
        return dx, dw, operators.bias_gradient(dy, layer.types[2]) if wanted[2] else None, None


def _in_the_graph(copy: torch.Tensor, original: tuple[torch.Tensor, int] | None) -> torch.Tensor:
    if original is None or not torch.is_grad_enabled():
        return copy
    if original[0]._version != original[1]:
        raise RuntimeError("A convolution's weights were changed in place, but its second gradient needs them.")
    return original[0].to(copy.dtype)


_apply: Any = super(torch.autograd.Function, FaltungConvolution).apply  # without the wrapper for functorch


def repeat(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, options: Any) -> torch.Tensor | None:
    """None unless `convolve` has run these options on such tensors."""
    if is_compiling():
        return None
    try:
        layers = _layers.get((x.shape, w.shape, bias is None, options), ())
    except TypeError:  # an option is a list, or a size is a symbol
        return None
    tensors = (x, w) if bias is None else (x, w, bias)
    for layer in layers:
        if layer.takes(tensors) and (not layer.autocast or torch.get_autocast_dtype(layer.autocast) is layer.types[0]):
            if torch.is_inference_mode_enabled() and x.dtype is w.dtype:  # no node, and no copy of w
                return layer.convolve(*tensors)
            return _apply(x, w, bias, layer)  # type: ignore[no-any-return]
    return None


def convolve(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, options: Any, geometry: Geometry, autocast: str | None
) -> torch.Tensor | None:
    """None if the call needs the dispatcher. Under a device type's `autocast`, float32 parameters count as x's type."""
    tensors = (x, w) if bias is None else (x, w, bias)
    types = {x.dtype, *(t.dtype for t in tensors if not (autocast and t.dtype == torch.float32))}
    if len(types) > 1 or list in map(type, options) or not _are_plain(tensors):
        return None
    key, layer = (x.shape, w.shape, bias is None, options), _Layer(tensors, geometry, autocast)
    remember(_layers, key, (layer, *_layers.get(key, ())[:_MOST_KINDS]))
    return _apply(x, w, bias, layer)  # type: ignore[no-any-return]
