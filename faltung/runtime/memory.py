"""Refusing work that cannot fit, before anything is allocated."""

import os
from collections.abc import Sequence

from faltung.errors import OutOfMemoryError
from faltung.plans import DeviceInfo


def require_room(doing: str, device: DeviceInfo, buffers: Sequence[int], host_bytes: int) -> None:
    """`buffers` has the bytes of each that the device must hold, and `host_bytes` is for all on the host."""
    needs = {
        f"in one buffer of {device.name}": (max(buffers, default=0), device.max_buffer_bytes),
        f"on {device.name}": (sum(buffers), device.memory_bytes),
        "on the host": (host_bytes, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
    }
    for where, (needed, available) in needs.items():
        if needed > available:
            raise OutOfMemoryError(
                f"{doing} needs {needed:,} bytes {where}, which has {available:,}. Use a smaller batch."
            )
