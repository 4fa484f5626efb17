"""One direction of one convolution."""

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from faltung.problem.dtypes import DType
from faltung.problem.epilogue import Epilogue
from faltung.problem.tensor import CHANNEL, GROUP, HEIGHT, ITEM, WIDTH, Tensor


class Direction(enum.Enum):
    """Which tensor is the result. The values are the bits of MIOpenDriver's -F."""

    FORWARD = 1
    BACKWARD_DATA = 2
    BACKWARD_WEIGHTS = 4

    def __str__(self) -> str:
        return {1: "fwd", 2: "bwd", 4: "wrw"}[self.value]

    __repr__ = __str__


FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS = Direction


@dataclass(frozen=True)
class Problem:
    """Relates x (g, n, c, d, h, w), w (g, k, c, t, r, s) and y (g, n, k, o, p, q), of which one is the result.

    A gradient stands in its tensor's place: the data gradient reads y and w, and writes x. Per spatial axis,
    position i of y meets position i * stride - padding + tap * dilation of x. A transposed convolution exchanges
    x and y in that rule, and its w is (g, c, k, t, r, s). All per-axis fields have three entries, whatever the rank.

    `describe` validates; this class does not, since solvers derive problems from valid ones.
    """

    direction: Direction
    x: Tensor
    w: Tensor
    y: Tensor
    stride: tuple[int, ...] = (1, 1, 1)
    padding: tuple[int, ...] = (0, 0, 0)
    padding_after: tuple[int, ...] = (0, 0, 0)  # recorded only: the shapes already hold its effect
    dilation: tuple[int, ...] = (1, 1, 1)
    transposed: bool = False
    epilogue: Epilogue = field(default_factory=Epilogue)
    allow_tf32: bool = False
    rank: int = 3

    @property
    def canonical(self) -> "Problem":
        """The same work with `transposed` off. The tensors keep their buffers."""
        if not self.transposed:
            return self
        direction = {FORWARD: BACKWARD_DATA, BACKWARD_DATA: FORWARD}.get(self.direction, self.direction)
        return replace(self, direction=direction, x=self.y, y=self.x, transposed=False)

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        if self.direction is BACKWARD_WEIGHTS:
            return self.x, self.y
        return self.x if self.direction is FORWARD else self.y, self.w

    @functools.cached_property
    def result(self) -> Tensor:
        return {FORWARD: self.y, BACKWARD_DATA: self.x, BACKWARD_WEIGHTS: self.w}[self.direction]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Every tensor that is read."""
        return (*self.operands, *self.epilogue.tensors.values())

    @functools.cached_property
    def dtype(self) -> DType:
        """The type of both operands."""
        return self.operands[0].dtype

    @property
    def groups(self) -> int:
        return self.x.shape[GROUP]

    @property
    def batch(self) -> int:
        return self.x.shape[ITEM]

    @property
    def filter_size(self) -> tuple[int, ...]:
        return self.w.spatial

    @property
    def filter_height(self) -> int:
        return self.w.shape[HEIGHT]

    @property
    def filter_width(self) -> int:
        return self.w.shape[WIDTH]

    @property
    def output_padding(self) -> tuple[int, ...]:
        """How far y of a transposed convolution goes beyond the last tap of x's last element."""
        axes = zip(self.x.spatial, self.filter_size, self.stride, self.dilation, strict=True)
        reaches = [(size - 1) * stride + dilation * (taps - 1) + 1 for size, taps, stride, dilation in axes]
        ends = map(sum, zip(self.padding, self.y.spatial, self.padding_after, strict=True))
        return tuple((end - reach) * self.transposed for end, reach in zip(ends, reaches, strict=True))

    @property
    def terms(self) -> int:
        """The most products in one sum."""
        plain = self.canonical
        if plain.direction is BACKWARD_WEIGHTS:
            return self.batch * math.prod(map(min, plain.x.spatial, plain.y.spatial))
        source = plain.operands[0]
        taps = self.filter_size
        if plain.direction is BACKWARD_DATA:
            axes = zip(taps, self.stride, self.dilation, strict=True)
            taps = tuple(-(-size * math.gcd(stride, dilation) // stride) for size, stride, dilation in axes)
        return source.shape[CHANNEL] * math.prod(map(min, taps, source.spatial))

    @property
    def flops(self) -> int:
        """Of the direct algorithm, taps that fall in the padding included."""
        return 2 * self.batch * self.w.size * math.prod(self.canonical.y.spatial)

    @functools.cached_property
    def nbytes(self) -> int:
        """The least memory traffic: each tensor once."""
        residual = self.epilogue.residual
        return self.x.nbytes + self.w.nbytes + self.y.nbytes + (residual.nbytes if residual else 0)

    def writes_evenly(self, axes: tuple[int, ...]) -> bool:
        """Whether the result and each of the epilogue's tensors keep one step over these axes, fastest first."""
        return all(tensor.is_even(axes) for tensor in (self.result, *self.epilogue.tensors.values()))

    def with_result(self, result: Tensor, epilogue: Epilogue) -> "Problem":
        x, w, y = (result if self.direction is d else tensor for d, tensor in self._by_direction)
        return replace(self, x=x, w=w, y=y, epilogue=epilogue)

    def with_result_view(self, view: Callable[[Tensor], Tensor]) -> "Problem":
        """The problem with one view taken of the result and of the epilogue's tensors."""
        return self.with_result(view(self.result), self.epilogue.viewed(view))

    def per_channel(self, buffer: str, dtype: DType, stride: int = 1) -> Tensor:
        """A vector with one element per channel of the result, broadcast to the result's shape."""
        shape = self.result.shape
        axis = ITEM if self.direction is BACKWARD_WEIGHTS else CHANNEL
        strides = {GROUP: shape[axis] * stride, axis: stride}
        return Tensor(buffer, dtype, shape, tuple(strides.get(a, 0) for a in range(6)))

    def plain_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape of x, w or y in PyTorch's order."""
        groups, items, channels = tensor.shape[:3]
        leading = (groups * items, channels) if tensor.buffer == self.w.buffer else (items, groups * channels)
        return (*leading, *tensor.spatial[3 - self.rank :])

    @property
    def _by_direction(self) -> tuple[tuple[Direction, Tensor], ...]:
        return (BACKWARD_DATA, self.x), (BACKWARD_WEIGHTS, self.w), (FORWARD, self.y)
