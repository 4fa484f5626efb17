"""A tensor as a strided view of a named buffer."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from faltung.problem.dtypes import Array, DType

# The six axes of every tensor. ITEM is the batch of x and y, and the first axis of w within one group.
GROUP, ITEM, CHANNEL, DEPTH, HEIGHT, WIDTH = range(6)
SPATIAL = (DEPTH, HEIGHT, WIDTH)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides with no gaps for axes stored in this order, slowest first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


@dataclass(frozen=True)
class Tensor:
    """Six axes, (group, item, channel, depth, height, width), with strides and offset in elements.

    Strides may be zero or negative. An axis of one element has stride 0, so equal views compare equal.
    """

    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __post_init__(self) -> None:
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @classmethod
    def grouped(
        cls, buffer: str, dtype: DType, shape: Sequence[int], strides: Sequence[int], groups: int, axis: int
    ) -> "Tensor":
        """From a shape in PyTorch's order, whose axis 0 or 1 runs over all groups."""
        sizes, steps = list(shape), list(strides)
        sizes[axis] //= groups
        missing = 5 - len(sizes)
        return cls(
            buffer,
            dtype,
            (groups, *sizes[:2], *[1] * missing, *sizes[2:]),
            (sizes[axis] * steps[axis], *steps[:2], *[0] * missing, *steps[2:]),
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the elements, gaps left out."""
        return self.size * self.dtype.itemsize

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.shape[DEPTH:]

    @property
    def span(self) -> range:
        """The positions in the buffer from the lowest element to the highest."""
        if not self.size:
            return range(self.offset, self.offset)
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return range(self.offset + sum(min(r, 0) for r in reaches), self.offset + sum(max(r, 0) for r in reaches) + 1)

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The axes in memory order, slowest first. Those with stride 0 lead."""
        return tuple(sorted(range(6), key=lambda axis: -abs(self.strides[axis]) or -math.inf))

    @functools.cached_property
    def channels_last(self) -> bool:
        return self.order[-1] in (GROUP, CHANNEL)

    @property
    def overlaps_itself(self) -> bool:
        """False only if each axis steps over all the faster ones, so that no two elements can share a place."""
        reach = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and abs(self.strides[axis]) < reach:
                return self.size > 0
            reach += abs(self.strides[axis]) * (self.shape[axis] - 1)
        return False

    def run(self, axes: Sequence[int]) -> tuple[int, int, set[int]]:
        """How far a walk over these axes, fastest first, keeps one step: the elements, the step, and the axes."""
        length, step, walked = 1, 0, set()
        for axis in axes:
            if length > 1 and self.shape[axis] > 1 and self.strides[axis] != length * step:
                break
            step = step if length > 1 else self.strides[axis]
            length *= self.shape[axis]
            walked.add(axis)
        return length, step, walked

    def is_even(self, axes: Sequence[int]) -> bool:
        """Whether a walk over these axes, fastest first, keeps one step to its end."""
        return len(self.run(axes)[2]) == len(axes)

    def is_aligned(self, axes: Sequence[int], lanes: int) -> bool:
        """Whether a walk over these axes meets whole vectors of `lanes` elements, each at a multiple of that."""
        length, step, walked = self.run(axes)
        others = (stride for axis, stride in enumerate(self.strides) if axis not in walked)
        return step == 1 and math.gcd(length, self.offset, *others) % lanes == 0

    def take(self, axis: int, indices: range) -> "Tensor":
        """The view of these indices along one axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(indices), strides[axis] * indices.step
        offset = self.offset + (indices.start * self.strides[axis] if indices else 0)
        return Tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def swap(self, first: int, second: int) -> "Tensor":
        """The view with two axes exchanged."""
        axes = [{first: second, second: first}.get(axis, axis) for axis in range(6)]
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def compact(self, buffer: str, dtype: DType) -> "Tensor":
        """A tensor of this shape and memory order that fills another buffer without gaps."""
        return Tensor(buffer, dtype, self.shape, dense_strides(self.shape, self.order))

    def view(self, storage: Array) -> Array:
        """The six-axis array within the flat host copy of the buffer."""
        itemsize = self.dtype.itemsize
        strides = [stride * itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, storage.view(np.uint8), self.offset * itemsize, strides)
