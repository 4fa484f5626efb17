"""The element types."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]
Array = NDArray[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT8_PAIR: DType = np.dtype(np.int16)
"""Two neighbouring channels, as a solver may see them."""

DTYPES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, INT32)


def sum_type(operands: DType) -> DType:
    """The type in which products of such operands are added up."""
    return {FLOAT64: FLOAT64, INT8: INT32, INT8_PAIR: INT32}.get(operands, FLOAT32)


def is_integer(dtype: DType) -> bool:
    return dtype.kind == "i"
