"""Devices, programs, buffers, launches and timing. Only this package touches a vendor's driver."""

import faltung.runtime.dependencies  # noqa: F401  first, since it imports pyopencl
from faltung.runtime.device import Buffer, Device, Event
from faltung.runtime.discovery import device_for_queue, get_device, list_devices
from faltung.runtime.executable import Executable
from faltung.runtime.parallel import precompile
from faltung.runtime.timing import time_ms

__all__ = [
    "Buffer",
    "Device",
    "Event",
    "Executable",
    "device_for_queue",
    "get_device",
    "list_devices",
    "precompile",
    "time_ms",
]
