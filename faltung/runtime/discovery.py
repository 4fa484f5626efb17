"""Finding the OpenCL devices, and choosing one."""

import functools
import os
import platform
import sys
from dataclasses import dataclass
from importlib import metadata

import pyopencl as cl

from faltung import settings
from faltung.errors import DeviceError, DTypeError
from faltung.runtime.dependencies import give_pocl_a_cache
from faltung.runtime.device import Device, driver_call, refuse_after_fork


@dataclass(frozen=True)
class Listing:
    """A row of `faltung devices`."""

    index: int
    name: str
    kind: str
    platform: str
    driver: str
    compute_units: int
    memory_bytes: int


def _announce_intel_wheel() -> None:
    """The `cpu` extra installs a runtime whose .icd file holds a placeholder, so the loader must be told of it."""
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return
    libraries = [os.path.normpath(str(file.locate())) for file in files if file.name == "libintelocl.so"]
    known = [entry for entry in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if entry]
    os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys(known + libraries))


def _devices_of(owner: cl.Platform) -> list[cl.Device]:
    try:
        return [device for device in owner.get_devices() if device.available and device.compiler_available]
    except cl.Error:  # a driver that is installed without its hardware
        return []


def _kind(device: cl.Device) -> str:
    return "GPU" if device.type & cl.device_type.GPU else "CPU" if device.type & cl.device_type.CPU else "other"


@functools.cache
def opencl_devices() -> tuple[cl.Device, ...]:
    """Every usable device: separate GPUs, then integrated ones, then CPUs. A platform listed twice counts once."""
    refuse_after_fork()
    _announce_intel_wheel()
    give_pocl_a_cache()
    try:
        platforms = {(found.name, found.version): found for found in cl.get_platforms()}
    except cl.Error:  # the loader's way to say that there are none
        platforms = {}
    devices = [device for owner in platforms.values() for device in _devices_of(owner)]
    ranks = {"GPU": 0, "CPU": 1, "other": 2}
    return tuple(sorted(devices, key=lambda d: (ranks[_kind(d)], bool(d.host_unified_memory), d.platform.name)))


def list_devices() -> list[Listing]:
    return [
        Listing(i, d.name.strip(), _kind(d), d.platform.name, d.driver_version, d.max_compute_units, d.global_mem_size)
        for i, d in enumerate(opencl_devices())
    ]


def no_device_message() -> str:
    has_wheel = sys.platform == "linux" and platform.machine() == "x86_64"
    command = "pip install intel-opencl-rt intel-cmplr-lib-rt" if has_wheel else "sudo apt install pocl-opencl-icd"
    return f"There is no OpenCL device. To run on the CPU, install a runtime with: {command}"


@functools.cache
def _open(index: int) -> Device:
    handle = opencl_devices()[index]
    with driver_call(f"opening {handle.name.strip()}"):
        context = cl.Context([handle])  # named, since a queue does not keep it alive on Intel's runtime
        return Device(cl.CommandQueue(context))


@functools.cache
def _index_of(choice: str) -> int:
    listings = list_devices()
    if not listings:
        raise DeviceError(no_device_message())
    if choice.isdecimal() and int(choice) < len(listings):
        return int(choice)
    for row in listings if not choice.isdecimal() or len(choice) > 2 else []:  # "4090" is a name, "3" never is
        if choice.lower() in f"{row.name} {row.platform} {row.kind}".lower():
            return row.index
    known = "; ".join(f"{row.index}: {row.name} ({row.platform})" for row in listings)
    raise DeviceError(f"No device matches {choice!r}. Give an index or part of a name: {known}.")


def get_device(choice: int | str | None = None) -> Device:
    """The device with this index, or with this in its name, platform or kind; else FALTUNG_DEVICE; else the first."""
    return _open(_index_of(settings.current().device if choice is None else str(choice)))


@functools.lru_cache(maxsize=16)
def device_for_queue(queue: cl.CommandQueue) -> Device:
    """The device of a caller's queue, working on that queue."""
    if not isinstance(queue, cl.CommandQueue):
        raise DTypeError(f"queue is of type {type(queue).__name__}, but must be a pyopencl.CommandQueue.")
    return Device(queue)
