"""The keywords that all operations share. docs/api.md describes them."""

from collections.abc import Sequence
from typing import Any, TypedDict

from numpy.typing import DTypeLike

from faltung.solvers import Solver

AnyArray = Any
"""A NumPy array or a pyopencl array. The result is of the same kind."""


class Keywords(TypedDict, total=False):
    layout: str | Sequence[str] | None
    out: AnyArray
    out_dtype: DTypeLike | None
    solver: str | int | Solver | None
    workspace_limit: int | None
    allow_tf32: bool
    device: int | str | None
    queue: Any
    alpha: float | AnyArray
    beta: float
    residual: AnyArray
    activation: str | None
    activation_args: float | Sequence[float]


class KeywordsWithBias(Keywords, total=False):
    bias: AnyArray
