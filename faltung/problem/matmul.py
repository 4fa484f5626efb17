"""A batched matrix product as a grouped 1x1 convolution: a group per matrix, and a pixel per row."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from faltung.errors import ShapeError
from faltung.problem.describe import MAX_EXTENT, check_ranges, element_type, result_type, whole_number
from faltung.problem.dtypes import FLOAT32
from faltung.problem.problem import FORWARD, Problem
from faltung.problem.tensor import Tensor

Strides = Sequence[int] | None
"""Between matrices, rows and columns, in elements. None is row-major with no gaps."""


def describe_matmul(
    batch: int,
    m: int,
    k: int,
    n: int,
    dtype: DTypeLike = FLOAT32,
    *,
    a_strides: Strides = None,
    b_strides: Strides = None,
    c_strides: Strides = None,
    out_dtype: DTypeLike | None = None,
    allow_tf32: bool = False,
) -> Problem:
    """c (batch, m, n) = a (batch, m, k) @ b (batch, k, n), with a in the buffer "x", b in "w" and c in "y"."""
    batch, m, n = (whole_number(name, size, 0) for name, size in (("The batch", batch), ("m", m), ("n", n)))
    k = whole_number("k", k, 1)
    if m > MAX_EXTENT:
        raise ShapeError(f"a has {m} rows. The limit is 2**30: split the rows over the batch.")
    operands = element_type("The input", dtype)
    a_batch, a_row, a_column = a_strides or (m * k, k, 1)
    b_batch, b_row, b_column = b_strides or (k * n, n, 1)
    c_batch, c_row, c_column = c_strides or (m * n, n, 1)
    result = result_type(FORWARD, operands, out_dtype)
    problem = Problem(
        FORWARD,
        Tensor("x", operands, (batch, 1, k, 1, 1, m), (a_batch, 0, a_column, 0, 0, a_row)),
        Tensor("w", operands, (batch, n, k, 1, 1, 1), (b_batch, b_column, b_row, 0, 0, 0)),
        Tensor("y", result, (batch, 1, n, 1, 1, m), (c_batch, 0, c_column, 0, 0, c_row)),
        allow_tf32=bool(allow_tf32) and operands == FLOAT32,
        rank=1,
    )
    check_ranges(problem)
    return problem
