"""A plan on a CUDA stream. The kernels are the PTX that NVIDIA's OpenCL compiler makes of them."""

import array
import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver

from faltung import kernels
from faltung.errors import BuildError, DeviceError, OutOfMemoryError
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
        kind = OutOfMemoryError if outcome[0] == nvidia.OUT_OF_MEMORY else kind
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


class StreamExecutable:
    """`starts` has the tensors' buffers, each with its distance from the address that a call gives.

    `upload` gives device memory that has a `data_ptr()`. All launches read their addresses from one table.
    """

    def __init__(self, device: Device, index: int, plan: Plan, starts: Mapping[str, int], upload: Upload) -> None:
        self.plan, self._context, self._lock = plan, _context(index), threading.Lock()
        maps = [maps for launch in plan.launches for maps in launch.buffers if isinstance(maps, TensorMaps)]
        maps_bytes = max((each.copies * len(each.recipes) * nvidia.MAP_BYTES for each in maps), default=0)
        places, self.scratch_bytes = {name: (i, start) for i, (name, start) in enumerate(starts.items())}, 0
        for name, nbytes in ({**plan.scratch_bytes, _MAPS: maps_bytes} if maps else plan.scratch_bytes).items():
            places[name] = len(starts), self.scratch_bytes
            self.scratch_bytes += round_up(nbytes, 256)
        self._names, self._places = list(places), [(slot, *place) for slot, place in enumerate(places.values())]
        self._table, self._kept = array.array("Q", bytes(8 * len(places))), list[object]()
        _checked(driver.cuCtxPushCurrent(self._context), "loading kernels")
        try:
            self._launches = [
                (
                    _function(device, index, kernels.program_text(launch), launch.kernel),
                    launch.groups,
                    launch.group_size,
                    self._parameters(device, launch, upload),
                )
                for launch in plan.launches
                if launch.groups
            ]
        finally:
            driver.cuCtxPopCurrent()

    def _keep(self, values: Array) -> int:
        self._kept.append(values)
        return values.ctypes.data

    def _parameters(self, device: Device, launch: Launch, upload: Upload) -> int:
        """The address of the launch's pointers to its arguments."""
        pointers, has_templates = [], False
        for buffer in launch.buffers:
            if buffer is None:
                pointers.append(self._keep(np.zeros(1, np.uint64)))
            elif isinstance(buffer, TensorMaps) and not has_templates:
                self._kept.append(templates := upload(nvidia.encode(buffer, device.handle)))
                pointers.append(self._keep(np.array([templates.data_ptr()], np.uint64)))
                has_templates = True
            else:  # a call on another stream may need other addresses at the same time, so the maps' copies are scratch
                slot = self._names.index(buffer if isinstance(buffer, str) else _MAPS)
                pointers.append(self._table.buffer_info()[0] + 8 * slot)
        pointers.append(self._keep(np.frombuffer(kernels.sizes_argument(launch), np.uint8)))
        return self._keep(np.array(pointers, np.uint64))

    def __call__(self, stream: int, *addresses: int) -> None:
        """Each buffer starts at a multiple of 16 bytes. The last address is of `scratch_bytes`, at a multiple of 256.

        The device must be the thread's current one. A thread that has not yet used it gets its context.
        """
        with self._lock:
            if not hasattr(_thread, "has_context"):
                _thread.has_context = _checked(driver.cuCtxSetCurrent(self._context), "launching")
            for slot, number, distance in self._places:
                self._table[slot] = addresses[number] + distance
            for function, groups, size, parameters in self._launches:
                outcome = driver.cuLaunchKernel(function, groups, 1, 1, size, 1, 1, 0, stream, parameters, 0)
                if outcome[0]:
                    _checked(outcome, "launching")
