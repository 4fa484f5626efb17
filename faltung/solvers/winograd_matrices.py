"""The matrices of Winograd's algorithm along one axis, from the points at which it interpolates."""

import functools
import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

Matrix = tuple[tuple[Fraction, ...], ...]

# Besides infinity. The six give half the error of the usual 0, ±1, ±2.
POINTS = {
    1: (),
    4: ("0", "1", "-1"),
    6: ("0", "5/8", "-5/8", "3/2", "-3/2"),
    8: ("0", "1", "-1", "1/2", "-1/2", "2", "-2"),
}


@dataclass(frozen=True, eq=False)
class Transforms:
    """Each takes values to points. The transposed ones of `filters` and `features` lead back."""

    image: Matrix
    filters: Matrix
    features: Matrix

    @property
    def points(self) -> int:
        return len(self.image)

    @property
    def step(self) -> int:
        """The results in a block."""
        return len(self.features[0])


Axes = tuple[Transforms, Transforms]
"""Of the height and the width. An axis with one point keeps its taps, as the depth does."""


@functools.cache
def spelled(axes: Axes, name: str, back: bool, in_double: bool) -> dict[str, int | str]:
    """The defines of kernels/transforms.h for the matrices with this name, or for the way `back`."""
    defines: dict[str, int | str] = dict(FROM_POINTS=back)
    for letter, axis in zip("HW", axes, strict=True):
        matrix = tuple(zip(*getattr(axis, name), strict=True)) if back else getattr(axis, name)
        rows = (", ".join(f"{float(value)!r}{'' if in_double else 'f'}" for value in row) for row in matrix)
        defines |= {f"MATRIX_{letter}": "{{" + "}, {".join(rows) + "}}", f"STEP_{letter}": axis.step}
        defines |= {f"FROM_{letter}": len(matrix[0]), f"TO_{letter}": len(matrix)}
    return defines


@functools.cache
def transforms(count: int, taps: int) -> Transforms:
    """With `count` multiplications for a filter of `taps`. With one of each, they change nothing."""
    points = [Fraction(text) for text in POINTS[count]]

    def with_roots(roots: list[Fraction]) -> tuple[Fraction, ...]:
        coefficients = [Fraction(1)]
        for root in roots:
            pairs = itertools.pairwise([Fraction(0), *coefficients, Fraction(0)])
            coefficients = [lower - root * same for lower, same in pairs]
        return (*coefficients, Fraction(0))[:count]

    def powers(length: int) -> Matrix:
        at_infinity = tuple(Fraction(i == length - 1) for i in range(length))
        return (*(tuple(point**i for i in range(length)) for point in points), at_infinity)

    others = [[other for other in points if other != point] for point in points]
    divisors = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    scaled = zip(powers(taps), [*divisors, 1], strict=True)
    filters = tuple(tuple(value / divisor for value in row) for row, divisor in scaled)
    return Transforms(tuple(with_roots(roots) for roots in (*others, points)), filters, powers(count + 1 - taps))
