"""A plan, compiled and ready to launch."""

from collections.abc import Mapping, Sequence

import pyopencl as cl

from faltung import kernels
from faltung.plans import Launch, Plan, TensorMaps
from faltung.runtime import nvidia, programs
from faltung.runtime.device import Buffer, Device, Event, driver_call, driver_error, refuse_after_fork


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


class Executable:
    """Call it with a buffer for each name in the plan. Calls may come from several threads."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device, self.plan = device, plan
        self._scratch_bytes = list(plan.scratch_bytes.items())
        self._steps = [_Step(device, launch) for launch in plan.launches if launch.groups]
        self._steps_after_packing = [step for step in self._steps if not step.weights_only]

    def __call__(
        self, buffers: Mapping[str, Buffer], wait_for: Sequence[Event] | None = None, weights_packed: bool = False
    ) -> Event:
        """Enqueue the launches, and return the last one's event without waiting.

        Scratch buffers are the device's own unless `buffers` has them. `weights_packed` says that an earlier call on
        the same weights has filled that PACKED, so the launches that depend on the weights alone are skipped.
        """
        refuse_after_fork()
        device, event = self.device, None
        queue, chained = device.queue, not device.in_order
        with device.lock:
            for name, nbytes in self._scratch_bytes:
                if name not in buffers:
                    buffers = {**buffers, name: device.scratch(name, nbytes)}
            if chained:
                wait_for = [*(wait_for or ()), *device.last_launch]
            try:
                for step in self._steps_after_packing if weights_packed else self._steps:
                    kernel = step.kernel
                    for i, name in step.named:
                        kernel.set_arg(i, buffers[name])
                    event = cl.enqueue_nd_range_kernel(queue, kernel, step.global_size, step.local_size, None, wait_for)
                    wait_for = [event] if chained else None
                if event is None:
                    event = cl.enqueue_marker(queue, wait_for)
            except cl.Error as error:
                raise driver_error(error, "launching a kernel") from error
            if chained:
                device.last_launch = [event]
        return event
