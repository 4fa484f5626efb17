"""Laying tensors out in a plan's scratch buffers."""

import math
from collections.abc import Iterable, Sequence

from faltung.kernels.macros import round_up
from faltung.plans import PACKED, WORKSPACE, DeviceInfo, Launch, Plan
from faltung.problem import DType, Tensor
from faltung.problem.tensor import dense_strides

_ALIGNMENT_BYTES = 256


class Workspace:
    """Hands out room from the start of the buffer. Setting `used` back frees what was taken since."""

    def __init__(self, device: DeviceInfo) -> None:
        self._limit = device.workspace_limit
        self.used = self.peak = self._packed_bytes = 0

    @property
    def free_bytes(self) -> int:
        """What one more tensor may take within the limit."""
        return max(self._limit - self._packed_bytes - round_up(self.used, _ALIGNMENT_BYTES), 0)

    def take(
        self,
        dtype: DType,
        shape: Sequence[int],
        order: Sequence[int],
        copies: int = 1,
        pitch: int = 1,
        packed: bool = False,
    ) -> Tensor:
        """A tensor whose axes lie in this order, with room behind it for further copies.

        The fastest axis is padded to a multiple of `pitch`. One tensor of a plan may be `packed` weights.
        """
        padded = [round_up(size, pitch) if axis == order[-1] else size for axis, size in enumerate(shape)]
        nbytes, start = copies * math.prod(padded) * dtype.itemsize, round_up(self.used, _ALIGNMENT_BYTES)
        if packed:
            self._packed_bytes = nbytes
            return Tensor(PACKED, dtype, tuple(shape), dense_strides(padded, order))
        self.used = start + nbytes
        self.peak = max(self.peak, self.used)
        return Tensor(WORKSPACE, dtype, tuple(shape), dense_strides(padded, order), start // dtype.itemsize)

    def plan(self, launches: Iterable[Launch]) -> Plan:
        return Plan(tuple(launches), self.peak + self._packed_bytes, self._packed_bytes)
