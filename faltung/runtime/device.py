"""A device with its queue: what it can do, and its memory."""

import contextlib
import functools
import os
import threading
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import pyopencl as cl

from faltung import settings
from faltung.errors import DeviceError, OutOfMemoryError
from faltung.plans import DeviceInfo
from faltung.problem import DType
from faltung.problem.dtypes import Array

Buffer = cl.Buffer
Event = cl.Event
DriverError = cl.Error

POISON = 0xFF  # in every byte, NaN in each floating-point type
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_LINE_BYTES, _WORTH_ALIGNING = 64, 2**14
_use = SimpleNamespace(has_begun=False, is_inherited=False)  # of OpenCL, by this process or one that it was forked from
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=lambda: setattr(_use, "is_inherited", _use.has_begun))


def refuse_after_fork() -> None:
    """A driver's threads do not survive a fork, and a call in the child would hang."""
    _use.has_begun = True
    if _use.is_inherited:
        raise DeviceError(
            "This process was forked after its parent used OpenCL, and drivers do not survive that. "
            "Start processes with multiprocessing.get_context('spawn')."
        )


def driver_error(error: cl.Error | int, doing: str) -> DeviceError:
    code, text = (error, f"error {error}") if isinstance(error, int) else (error.code, error)
    kind = OutOfMemoryError if code in _OUT_OF_MEMORY else DeviceError
    return kind(f"The OpenCL driver failed while {doing}: {text}")


class driver_call:
    """A context in which the driver's errors become ours. A class, since a generator costs a microsecond more."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        refuse_after_fork()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.Error):
            raise driver_error(error, self._doing) from error


def _claimed_writable(array: Array) -> Array:
    """The same memory, for pyopencl, which takes no read-only pointer even for a kernel's input."""
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


class Device:
    """All work goes through one queue. Hold `lock` from `scratch` until the launches that use it are enqueued."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue, self.context, self.handle = queue, queue.context, queue.device
        self.in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.is_nvidia = "cl_nv_device_attribute_query" in self.handle.extensions.split()
        self.lock = threading.RLock()
        self.last_launch: list[Event] = []  # on an out-of-order queue, what the next launch must wait for
        self._scratch: dict[str, tuple[Buffer, int]] = {}

    @functools.cached_property
    def hardware(self) -> DeviceInfo:
        """The device without vendor paths or settings."""
        handle = self.handle
        return DeviceInfo(
            name=handle.name.strip(),
            driver=f"{handle.platform.name} {handle.driver_version}",
            is_cpu=bool(handle.type & cl.device_type.CPU) and not handle.type & cl.device_type.GPU,
            compute_units=handle.max_compute_units,
            clock_mhz=handle.max_clock_frequency or 2000,  # virtual machines report 0
            max_group_size=handle.max_work_group_size,
            local_bytes=handle.local_mem_size,
            memory_bytes=handle.global_mem_size,
            max_buffer_bytes=handle.max_mem_alloc_size,
            workspace_limit=min(handle.max_mem_alloc_size, handle.global_mem_size // 8),
            vector_width=min(max(handle.native_vector_width_float, 4), 16),
            has_float64="cl_khr_fp64" in handle.extensions.split(),
            prefetches=handle.platform.name.startswith(("Intel", "Portable"))
            and bool(handle.type & cl.device_type.CPU),
        )

    @functools.cached_property
    def probes(self) -> dict[str, str | None]:
        """Each vendor path, with None if it gave the right answer here, or else the reason that it is off."""
        from faltung.runtime.probes import run_probes  # the probes launch kernels on this device

        return run_probes(self)

    @property
    def info(self) -> DeviceInfo:
        """The device as solvers see it, under the settings in force."""
        now = settings.current()
        features = frozenset(() if now.portable else (name for name, why in self.probes.items() if why is None))
        features -= {"wgmma"} if now.debug_disable_wgmma else set()
        info = replace(self.hardware, features=features, wide_indices=now.debug_64_bit_indices)
        return info.limited(now.workspace_limit)

    def _buffer(self, nbytes: int, flags: int, host: Array | None = None) -> Buffer:
        if nbytes > self.hardware.max_buffer_bytes:
            raise OutOfMemoryError(
                f"A buffer of {nbytes:,} bytes is needed, but {self.hardware.name} allows at most "
                f"{self.hardware.max_buffer_bytes:,} in one. Split the batch."
            )
        with driver_call(f"allocating {nbytes} bytes"):
            return cl.Buffer(self.context, flags, max(nbytes, 1), host)

    def allocate(self, nbytes: int) -> Buffer:
        return self._buffer(nbytes, cl.mem_flags.READ_WRITE)

    def upload(self, storage: Array) -> Buffer:
        """A buffer that holds a copy of a flat array."""
        buffer = self.allocate(storage.nbytes)
        if storage.size:
            with driver_call("copying to the device"):
                cl.enqueue_copy(self.queue, buffer, storage.view(np.uint8))
        return buffer

    def copy(self, source: Buffer, offset_bytes: int, nbytes: int, wait_for: list[Event]) -> Buffer:
        """A buffer that holds a copy of part of another. Later launches wait for it; the host does not."""
        buffer = self.allocate(nbytes)
        if nbytes:
            with driver_call("copying on the device"), self.lock:
                waits = [*wait_for, *self.last_launch]
                event = cl.enqueue_copy(
                    self.queue, buffer, source, src_offset=offset_bytes, byte_count=nbytes, wait_for=waits
                )
                self.last_launch = [] if self.in_order else [event]
        return buffer

    def part(self, buffer: Buffer, offset_bytes: int, nbytes: int) -> Buffer:
        """A buffer that is part of another."""
        with driver_call("making a sub-buffer"):
            return buffer.get_sub_region(offset_bytes, max(nbytes, 1))

    @functools.cached_property
    def _takes_host_pointers(self) -> bool:
        with contextlib.suppress(cl.Error, AttributeError):  # before OpenCL 2.0
            return bool(self.handle.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM)
        return False

    def can_wrap(self, storage: Array, others: list[Array]) -> bool:
        """OpenCL leaves it undefined what becomes of two buffers over the same host memory."""
        return self._takes_host_pointers or not any(np.may_share_memory(storage, other) for other in others)

    def events_of(self, array: Any) -> list[Event]:
        """A pyopencl array's. One from another queue may be waited for only once that queue is flushed."""
        if array.events and array.queue is not self.queue and array.queue is not None and array.queue != self.queue:
            array.queue.flush()
        return array.events  # type: ignore[no-any-return]

    def wrap(self, storage: Array, writable: bool) -> Buffer:
        """A buffer over the memory of a flat array, which a CPU device uses in place."""
        if not storage.size:
            return self.allocate(0)
        if self._takes_host_pointers:  # Intel's runtime would copy into a buffer what is not aligned to 128 bytes
            raw = storage.view(np.uint8)
            return cast(Buffer, cl.SVM(raw if raw.flags.writeable else _claimed_writable(raw)))
        access = cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        return self._buffer(storage.nbytes, cl.mem_flags.USE_HOST_PTR | access, storage.view(np.uint8))

    def read_into(self, storage: Array, buffer: Buffer, offset_bytes: int = 0) -> None:
        """Wait for the queue, and fill a flat array from a buffer."""
        if storage.size:
            with driver_call("running kernels or copying their result"):
                if self.hardware.is_cpu and self._takes_host_pointers:
                    self.queue.finish()  # on Intel's runtime, only this lends the calling thread to the kernels
                target = storage.view(np.uint8)
                if isinstance(buffer, cl.SVM):
                    if buffer.svm_ptr != target.__array_interface__["data"][0]:
                        target[:] = buffer.mem[offset_bytes : offset_bytes + target.size]
                    return
                cl.enqueue_copy(self.queue, target, buffer, src_offset=offset_bytes, wait_for=self.last_launch)

    def host_storage(self, count: int, dtype: DType) -> Array:
        """An empty flat array. A large one starts at a cache line, since vectors that straddle two are slow."""
        if count < _WORTH_ALIGNING:
            return np.empty(count, dtype)
        spare = np.empty(count * dtype.itemsize + _LINE_BYTES, np.uint8)
        return spare[-spare.ctypes.data % _LINE_BYTES :][: count * dtype.itemsize].view(dtype)

    def download(self, buffer: Buffer, dtype: DType, count: int, offset: int = 0) -> Array:
        storage = np.empty(count, dtype)
        self.read_into(storage, buffer, offset * dtype.itemsize)
        return storage

    def poison(self, buffer: Buffer, nbytes: int | None = None) -> None:
        """Fill a buffer with NaN, so that an element which a kernel fails to write, or reads too early, shows."""
        with driver_call("filling a buffer"):
            nbytes = nbytes or buffer.size
            pattern = np.full(next(n for n in (16, 4, 2, 1) if nbytes % n == 0), POISON, np.uint8)
            event = cl.enqueue_fill_buffer(self.queue, buffer, pattern, 0, nbytes, wait_for=self.last_launch)
        if not self.in_order:
            self.last_launch = [event]

    def scratch(self, name: str, nbytes: int) -> Buffer:
        """A scratch buffer that all plans on this queue share, grown to at least this size."""
        if name not in self._scratch or nbytes > self._scratch[name][1]:
            self._scratch.pop(name, None)  # the driver frees it once the launches that use it have ended
            self._scratch[name] = self.allocate(nbytes), nbytes
        return self._scratch[name][0]

    def finish(self) -> None:
        with driver_call("running kernels"):
            self.queue.finish()
