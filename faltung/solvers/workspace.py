"""Laying tensors out in a plan's workspace."""

import math
from collections.abc import Sequence

from faltung.kernels.macros import round_up
from faltung.plans import WORKSPACE, DeviceInfo
from faltung.problem import DType, Tensor
from faltung.problem.tensor import dense_strides

_ALIGNMENT_BYTES = 256


class Workspace:
    """Hands out room from the start of the buffer. `nbytes` is the most that was ever in use."""

    def __init__(self, device: DeviceInfo) -> None:
        self._limit = device.workspace_limit
        self.used = self.nbytes = 0

    @property
    def free_bytes(self) -> int:
        """What one more tensor may take within the limit."""
        return max(self._limit - round_up(self.used, _ALIGNMENT_BYTES), 0)

    def take(self, dtype: DType, shape: Sequence[int], order: Sequence[int], copies: int = 1, pitch: int = 1) -> Tensor:
        """A tensor whose axes lie in this order, with room behind it for further copies.

        The fastest axis is padded to a multiple of `pitch`.
        """
        padded = [round_up(size, pitch) if axis == order[-1] else size for axis, size in enumerate(shape)]
        start = round_up(self.used, _ALIGNMENT_BYTES)
        self.used = start + copies * math.prod(padded) * dtype.itemsize
        self.nbytes = max(self.nbytes, self.used)
        return Tensor(WORKSPACE, dtype, tuple(shape), dense_strides(padded, order), start // dtype.itemsize)
