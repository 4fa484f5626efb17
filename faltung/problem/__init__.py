"""What to compute: shapes, types, layouts and the epilogue."""

from faltung.problem.describe import Layout, describe
from faltung.problem.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, DType
from faltung.problem.epilogue import ACTIVATIONS, Epilogue
from faltung.problem.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Direction, Problem
from faltung.problem.tensor import Tensor

__all__ = [
    "ACTIVATIONS",
    "BACKWARD_DATA",
    "BACKWARD_WEIGHTS",
    "BFLOAT16",
    "DTYPES",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "FORWARD",
    "INT8",
    "INT32",
    "DType",
    "Direction",
    "Epilogue",
    "Layout",
    "Problem",
    "Tensor",
    "describe",
]
