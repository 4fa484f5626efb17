"""A plan on a CUDA stream. The kernels are the PTX that NVIDIA's OpenCL compiler makes of them."""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver

from faltung import kernels
from faltung.errors import BuildError, DeviceError
from faltung.plans import Launch, Plan, TensorMaps
from faltung.problem.dtypes import Array
from faltung.runtime import nvidia, programs
from faltung.runtime.device import Device

_MAPS = "maps"  # scratch, in which each work-group completes its own copies of the tensor maps


def _checked(outcome: tuple[Any, ...], doing: str, kind: type[DeviceError] = DeviceError) -> Any:
    if outcome[0] != driver.CUresult.CUDA_SUCCESS:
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
        ptx = re.sub(rb"\.target sm_\w+", b".target sm_90a", ptx)
    limits = nvidia.register_limits(text)
    options = [driver.CUjit_option.CU_JIT_MAX_REGISTERS] * len(limits)
    module = _checked(
        driver.cuModuleLoadDataEx(ptx + b"\0", len(limits), options, limits), f"loading {name}", BuildError
    )
    return _checked(driver.cuModuleGetFunction(module, name.encode()), f"loading {name}", BuildError)


class _Step:
    def __init__(self, device: Device, index: int, launch: Launch, upload: Callable[[Array], Any]) -> None:
        self.function = _function(device, index, kernels.program_text(launch), launch.kernel)
        self.shape = (launch.groups, 1, 1, launch.group_size, 1, 1, 0)
        self.addresses = np.zeros(len(launch.buffers), np.uint64)
        self.named = [(i, name) for i, name in enumerate(launch.buffers) if isinstance(name, str)]
        self.maps_bytes = 0
        slots = [(i, maps) for i, maps in enumerate(launch.buffers) if isinstance(maps, TensorMaps)]
        if slots:  # a call on another stream may need other addresses at the same time, so the copies are scratch
            encoded = nvidia.encode(slots[0][1])
            self._templates, self.maps_bytes = upload(encoded), encoded.nbytes
            self.addresses[slots[0][0]] = self._templates.data_ptr()
            self.named.append((slots[1][0], _MAPS))
        self._sizes = np.frombuffer(kernels.sizes_argument(launch), np.uint8)
        places = [self.addresses.ctypes.data + 8 * i for i in range(len(launch.buffers))]
        self._places = np.array([*places, self._sizes.ctypes.data], np.uint64)
        self.parameters = self._places.ctypes.data


class StreamExecutable:
    """`upload` gives device memory that has a `data_ptr()`. Each call brings `scratch_bytes` of scratch."""

    def __init__(self, device: Device, index: int, plan: Plan, upload: Callable[[Array], Any]) -> None:
        self.plan, self._context, self._lock = plan, _context(index), threading.Lock()
        _checked(driver.cuCtxPushCurrent(self._context), "loading kernels")
        try:
            self._steps = [_Step(device, index, launch, upload) for launch in plan.launches if launch.groups]
        finally:
            driver.cuCtxPopCurrent()
        self._offsets, self.scratch_bytes = {}, 0
        for name, nbytes in {**plan.scratch_bytes, _MAPS: max((s.maps_bytes for s in self._steps), default=0)}.items():
            self._offsets[name] = self.scratch_bytes
            self.scratch_bytes += -(-nbytes // 256) * 256

    def __call__(self, addresses: Mapping[str, int], scratch: int, stream: int) -> None:
        """Each address is a multiple of 16 bytes, and that of the scratch one of 256."""
        addresses = {**addresses, **{name: scratch + offset for name, offset in self._offsets.items()}}
        with self._lock:
            driver.cuCtxPushCurrent(self._context)
            try:
                for step in self._steps:
                    for i, name in step.named:
                        step.addresses[i] = addresses[name]
                    _checked(driver.cuLaunchKernel(step.function, *step.shape, stream, step.parameters, 0), "launching")
            finally:
                driver.cuCtxPopCurrent()
