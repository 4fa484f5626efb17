"""The gradient of a bias, as the weight gradient of a 1x1 convolution on an image of ones."""

from faltung.problem.dtypes import DType
from faltung.problem.problem import BACKWARD_WEIGHTS, Problem
from faltung.problem.tensor import CHANNEL, GROUP, Tensor


def bias_gradient(dy: Tensor, rank: int, dtype: DType) -> Problem:
    """Reads the single 1 in the buffer "x", and writes one sum for each channel of dy to the buffer "w"."""
    groups, channels = dy.shape[GROUP], dy.shape[CHANNEL]
    ones = Tensor("x", dy.dtype, (*dy.shape[:CHANNEL], 1, *dy.spatial), (0,) * 6)
    sums = Tensor("w", dtype, (groups, channels, 1, 1, 1, 1), (channels, 1, 0, 0, 0, 0))
    return Problem(BACKWARD_WEIGHTS, ones, sums, dy, rank=rank)
