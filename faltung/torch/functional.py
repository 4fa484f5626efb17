"""The convolutions of torch.nn.functional, with their signatures."""

from collections.abc import Callable, Sequence

import torch

from faltung.errors import ArgumentError, ShapeError
from faltung.torch import operators
from faltung.torch.tensors import Geometry

PerAxis = int | Sequence[int]


def _per_axis(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    if type(value) is tuple and len(value) == rank:
        return value
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} is {value!r}, but must be one value or {rank}.")
    return values * (rank // len(values))


def _named_padding(
    name: str, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[tuple[int, ...]]:
    if name != "valid" and (name != "same" or max(stride) > 1):
        raise ArgumentError(f"padding is {name!r}. Use numbers, 'valid', or 'same' with stride 1.")
    totals = [gap * (size - 1) * (name == "same") for size, gap in zip(taps, dilation, strict=True)]
    return [tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)]


def convolve(
    rank: int,
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    output_padding: PerAxis | None = None,
) -> torch.Tensor:
    """Transposed if there is an `output_padding`."""
    axes, kind = x.dim() - rank, "cuda" if x.is_cuda else "cpu"
    if w.dim() != rank + 2 or axes not in (1, 2):
        raise ShapeError(f"A {rank}-D convolution cannot take input {tuple(x.shape)} and weight {tuple(w.shape)}.")
    if torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        x, w, bias = x if x.dtype == dtype else x.to(dtype), w.to(dtype), None if bias is None else bias.to(dtype)
    steps, gaps = _per_axis("stride", stride, rank), _per_axis("dilation", dilation, rank)
    if isinstance(padding, str):
        before, after = _named_padding(padding, w.shape[2:], steps, gaps)
    else:
        before = after = _per_axis("padding", padding, rank)
    extra = (0,) * rank if output_padding is None else _per_axis("output_padding", output_padding, rank)
    geometry = Geometry(steps, before, after, gaps, output_padding is not None, extra, groups)
    y: torch.Tensor = operators.convolve(x if axes == 2 else x[None], w, bias, geometry)
    return y if axes == 2 else y[0]


def _plain(rank: int) -> Callable[..., torch.Tensor]:
    def conv(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> torch.Tensor:
        """As in torch.nn.functional."""
        return convolve(rank, input, weight, bias, stride, padding, dilation, groups)

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return conv


def _transposed(rank: int) -> Callable[..., torch.Tensor]:
    def conv_transpose(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> torch.Tensor:
        """As in torch.nn.functional."""
        return convolve(
            rank, input, weight, bias, stride, _per_axis("padding", padding, rank), dilation, groups, output_padding
        )

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return conv_transpose


conv1d, conv2d, conv3d = map(_plain, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
