"""A plan on a CUDA stream. The kernels are the PTX that NVIDIA's OpenCL compiler makes of them."""

import array
import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from faltung import kernels
from faltung.errors import BuildError, DeviceError
from faltung.kernels.macros import round_up
from faltung.plans import Launch, Plan, TensorMaps
from faltung.problem.dtypes import Array
from faltung.runtime import nvidia, programs
from faltung.runtime.device import Device

Upload = Callable[[Array], Any]
_MAPS = "maps"  # scratch, in which each work-group completes its own copies of the tensor maps
_thread = threading.local()
_SUCCESS = driver.CUresult.CUDA_SUCCESS


def _checked(outcome: tuple[Any, ...], doing: str, kind: type[DeviceError] = DeviceError) -> Any:
    if outcome[0] != _SUCCESS:
        raise kind(f"NVIDIA's driver failed while {doing}: {outcome[0]!r}")
    return outcome[-1]


@functools.cache
def _context(index: int) -> Any:
    _checked(driver.cuInit(0), "starting")
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index), "starting")), "starting")


@functools.cache  # for good, since a captured graph may run it at any time
def _function(device: Device, index: int, text: str, name: str) -> Any:
    ptx = programs.binary_of(programs.program(device.context, device.handle, text), device.handle)
    ptx = re.sub(rb"%envreg[0-5]\b", b"0", ptx.rstrip(b"\0"))  # OpenCL's offsets of the range
    if "wgmma" in device.info.features:  # only that target has more than 48 KB of static local memory
        ptx = nvidia.for_hopper(ptx)
    module = _checked(driver.cuModuleLoadData(ptx + b"\0"), f"loading {name}", BuildError)
    return _checked(driver.cuModuleGetFunction(module, name.encode()), f"loading {name}", BuildError)


class _Step:
    """`places` gives each buffer's number in a call's addresses, and its distance from that one."""

    def __init__(
        self, device: Device, index: int, launch: Launch, places: Mapping[str, tuple[int, int]], upload: Upload
    ) -> None:
        function = _function(device, index, kernels.program_text(launch), launch.kernel)
        self.shape = (function, launch.groups, 1, 1, launch.group_size, 1, 1, 0)
        self.addresses = array.array("Q", bytes(8 * len(launch.buffers)))
        self.bound = [(i, *places[name]) for i, name in enumerate(launch.buffers) if isinstance(name, str)]
        slots = [(i, maps) for i, maps in enumerate(launch.buffers) if isinstance(maps, TensorMaps)]
        if slots:  # a call on another stream may need other addresses at the same time, so the copies are scratch
            self._templates = upload(nvidia.encode(slots[0][1], device.handle))
            self.addresses[slots[0][0]] = self._templates.data_ptr()
            self.bound.append((slots[1][0], *places[_MAPS]))
        self._sizes = np.frombuffer(kernels.sizes_argument(launch), np.uint8)
        pointers = [self.addresses.buffer_info()[0] + 8 * i for i in range(len(launch.buffers))]
        self._pointers = np.array([*pointers, self._sizes.ctypes.data], np.uint64)
        self.parameters = self._pointers.ctypes.data


class StreamExecutable:
    """`names` are those of the tensors' buffers. `upload` gives device memory that has a `data_ptr()`."""

    def __init__(self, device: Device, index: int, plan: Plan, names: Sequence[str], upload: Upload) -> None:
        self.plan, self._context, self._lock = plan, _context(index), threading.Lock()
        maps = [maps for launch in plan.launches for maps in launch.buffers if isinstance(maps, TensorMaps)]
        maps_bytes = max((each.copies * len(each.recipes) * nvidia.MAP_BYTES for each in maps), default=0)
        places, self.scratch_bytes = {name: (i, 0) for i, name in enumerate(names)}, 0
        for name, nbytes in {**plan.scratch_bytes, _MAPS: maps_bytes}.items():
            places[name] = len(names), self.scratch_bytes
            self.scratch_bytes += round_up(nbytes, 256)
        _checked(driver.cuCtxPushCurrent(self._context), "loading kernels")
        try:
            self._steps = [_Step(device, index, launch, places, upload) for launch in plan.launches if launch.groups]
        finally:
            driver.cuCtxPopCurrent()

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        """The tensors' addresses are multiples of 16 bytes. The last is of `scratch_bytes`, at a multiple of 256.

        The device must be the thread's current one. A thread that has not yet used it gets its context.
        """
        with self._lock:
            if not hasattr(_thread, "has_context"):
                _thread.has_context = _checked(driver.cuCtxSetCurrent(self._context), "launching")
            for step in self._steps:
                for i, number, distance in step.bound:
                    step.addresses[i] = addresses[number] + distance
                _checked(driver.cuLaunchKernel(*step.shape, stream, step.parameters, 0), "launching")
