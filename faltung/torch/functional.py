"""The convolutions of torch.nn.functional, with their signatures."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from faltung.errors import ArgumentError, ShapeError
from faltung.torch import eager, operators
from faltung.torch.tensors import Geometry

PerAxis = int | Sequence[int]


def _per_axis(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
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


def _geometry(
    taps: Sequence[int], stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int, extra: PerAxis | None
) -> Geometry:
    rank = len(taps)
    steps, gaps = _per_axis("stride", stride, rank), _per_axis("dilation", dilation, rank)
    if isinstance(padding, str):
        before, after = _named_padding(padding, taps, steps, gaps)
    else:
        before = after = _per_axis("padding", padding, rank)
    output_padding = _per_axis("output_padding", 0 if extra is None else extra, rank)
    return Geometry(steps, before, after, gaps, extra is not None, output_padding, groups)


def convolve(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    """The options are the rank, then those of `_geometry`. It is transposed if there is an output padding."""
    if (y := eager.repeat(x, w, bias, options)) is not None:
        return y
    rank, kind = options[0], "cuda" if x.is_cuda else "cpu"
    if w.dim() != rank + 2 or x.dim() - rank not in (1, 2):
        raise ShapeError(f"A {rank}-D convolution cannot take input {tuple(x.shape)} and weight {tuple(w.shape)}.")
    if x.dim() == rank + 1:
        return convolve(x[None], w, bias, *options)[0]
    casts = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    if casts and x.dtype != (dtype := torch.get_autocast_dtype(kind)):
        return convolve(x.to(dtype), w, bias, *options)
    geometry = _geometry(w.shape[2:], *options[1:])
    if (y := eager.convolve(x, w, bias, options, geometry, kind if casts else None)) is not None:
        return y
    if casts:
        w, bias = w.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return operators.convolution(x, w, bias, *geometry)  # type: ignore[no-any-return]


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
        return convolve(input, weight, bias, rank, stride, padding, dilation, groups, None)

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
            input, weight, bias, rank, stride, _per_axis("padding", padding, rank), dilation, groups, output_padding
        )

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return conv_transpose


conv1d, conv2d, conv3d = map(_plain, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
