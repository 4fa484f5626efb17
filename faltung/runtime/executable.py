"""A plan, compiled and ready to launch."""

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import pyopencl as cl

from faltung import kernels
from faltung.errors import BuildError
from faltung.plans import Launch, Plan, TensorMaps
from faltung.runtime import nvidia, programs
from faltung.runtime.device import Buffer, Device, Event, driver_call, driver_error, refuse_after_fork

_enqueue = cl.enqueue_nd_range_kernel


@functools.cache
def _enqueue_without_event() -> Callable[..., int]:
    """pyopencl always asks for an event, which keeps an NVIDIA GPU idle for 2 us. This is the function that it calls:
    that of a preloaded tool, or else its own loader's."""
    name = "clEnqueueNDRangeKernel"
    return cast(Callable[..., int], getattr(ctypes.CDLL(None), name, None) or ctypes.CDLL(cl._cl.__file__)[name])


class _Step:
    """One launch, with every argument set that is the same in each call."""

    def __init__(self, device: Device, launch: Launch) -> None:
        program = programs.program(device.context, device.handle, kernels.program_text(launch))
        self.weights_only = launch.weights_only
        self.global_size, self.local_size = (launch.groups * launch.group_size,), (launch.group_size,)
        self.named = [(i, name) for i, name in enumerate(launch.buffers) if isinstance(name, str)]
        distinct = {maps for maps in launch.buffers if isinstance(maps, TensorMaps)}
        self.maps: dict[object, Buffer] = {maps: device.upload(nvidia.encode(maps, device.handle)) for maps in distinct}
        with driver_call(f"preparing the kernel {launch.kernel}"):
            self.kernel = cl.Kernel(program, launch.kernel)
            for i, buffer in enumerate(launch.buffers):
                self.kernel.set_arg(i, self.maps.get(buffer))
            self.kernel.set_arg(len(launch.buffers), kernels.sizes_argument(launch))
            most = self.kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
        if most < launch.group_size and not device.is_nvidia:  # whose driver gives 256 for every kernel
            raise BuildError(f"The kernel {launch.kernel} needs {launch.group_size} work-items, but can have {most}.")
        self.enqueue_quietly = None
        if device.in_order and device.is_nvidia and sys.platform == "linux":
            handles = (ctypes.c_void_p(owner.int_ptr) for owner in (device.queue, self.kernel))
            sizes = ((ctypes.c_size_t * 1)(*size) for size in (self.global_size, self.local_size))
            self.enqueue_quietly = functools.partial(_enqueue_without_event(), *handles, 1, None, *sizes, 0, None, None)


class Executable:
    """Call it with a buffer for each name in the plan. Calls may come from several threads."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device, self.plan = device, plan
        self._scratch_bytes = list(plan.scratch_bytes.items())
        self._steps = [_Step(device, launch) for launch in plan.launches if launch.groups]
        self._steps_after_packing = [step for step in self._steps if not step.weights_only]

    def __call__(
        self, buffers: Mapping[str, Buffer], wait_for: Sequence[Event] | None = None, weights_packed: bool = False
    ) -> list[Event]:
        """Enqueue the launches without waiting. A caller who passes `wait_for`, even empty, gets the last one's event.

        Scratch buffers are the device's own unless `buffers` has them. `weights_packed` says that an earlier call on
        the same weights has filled that PACKED, so the launches that depend on the weights alone are skipped.
        """
        refuse_after_fork()
        device, steps = self.device, self._steps_after_packing if weights_packed else self._steps
        queue, announced = device.queue, None if wait_for is None or not steps else steps[-1]
        with device.lock:
            for name, nbytes in self._scratch_bytes:
                if name not in buffers:
                    buffers = {**buffers, name: device.scratch(name, nbytes)}
            events = [*wait_for, *device.last_launch] if wait_for else device.last_launch
            try:
                for step in steps:
                    kernel = step.kernel
                    for i, name in step.named:
                        kernel.set_arg(i, buffers[name])
                    if step is announced or step.enqueue_quietly is None or (events and step is steps[0]):
                        waits = events if step is steps[0] or not device.in_order else None
                        events = [_enqueue(queue, kernel, step.global_size, step.local_size, None, waits)]
                    elif status := step.enqueue_quietly():
                        raise driver_error(status, "launching a kernel")
                if not steps:
                    events = [cl.enqueue_marker(queue, events)]
            except cl.Error as error:
                raise driver_error(error, "launching a kernel") from error
            if not device.in_order:
                device.last_launch = events
        return events
