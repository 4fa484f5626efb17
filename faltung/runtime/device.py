"""A device with its queue: what it can do, and its memory."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyopencl as cl

from faltung import settings
from faltung.errors import DeviceError, OutOfMemoryError
from faltung.plans import DeviceInfo
from faltung.problem import DType
from faltung.problem.dtypes import Array

Buffer = cl.Buffer
Event = cl.Event

POISON = 0xFF  # in every byte, NaN in each floating-point type
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_first_user: list[int] = []


def refuse_after_fork() -> None:
    """A driver's threads do not survive a fork, and a call in the child would hang."""
    if not _first_user:
        _first_user.append(os.getpid())
    elif _first_user[0] != os.getpid():
        raise DeviceError(
            "This process was forked after its parent used OpenCL, and drivers do not survive that. "
            "Start processes with multiprocessing.get_context('spawn')."
        )


def driver_error(error: cl.Error, doing: str) -> DeviceError:
    kind = OutOfMemoryError if error.code in _OUT_OF_MEMORY else DeviceError
    return kind(f"The OpenCL driver failed while {doing}: {error}")


@contextlib.contextmanager
def driver_call(doing: str) -> Iterator[None]:
    refuse_after_fork()
    try:
        yield
    except cl.Error as error:
        raise driver_error(error, doing) from error


class Device:
    """All work goes through one queue. Hold `lock` from `workspace` until the launches that use it are enqueued."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue, self.context, self.handle = queue, queue.context, queue.device
        self.in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.lock = threading.RLock()
        self.last_launch: list[Event] = []  # on an out-of-order queue, what the next launch must wait for
        self._workspace: Buffer | None = None
        self._workspace_bytes = 0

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
        info = replace(self.hardware, features=features, wide_indices=now.debug_64_bit_indices)
        return info.limited(now.workspace_limit)

    def _buffer(self, nbytes: int, flags: int, host: Array | None = None) -> Buffer:
        if nbytes > self.hardware.max_buffer_bytes:
            raise OutOfMemoryError(
                f"A buffer of {nbytes:,} bytes is needed, but {self.hardware.name} allows at most "
                f"{self.hardware.max_buffer_bytes:,} in one. Split the batch."
            )
        with driver_call(f"allocating {nbytes:,} bytes"):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | flags, max(nbytes, 1), host)

    def allocate(self, nbytes: int) -> Buffer:
        return self._buffer(nbytes, 0)

    def upload(self, storage: Array) -> Buffer:
        """A buffer that holds a copy of a flat array."""
        buffer = self.allocate(storage.nbytes)
        if storage.size:
            with driver_call("copying to the device"):
                cl.enqueue_copy(self.queue, buffer, storage.view(np.uint8))
        return buffer

    def wrap(self, storage: Array) -> Buffer:
        """A buffer over the memory of a flat array, which a CPU device uses in place."""
        return self._buffer(storage.nbytes, cl.mem_flags.USE_HOST_PTR, storage.view(np.uint8))

    def read_into(self, storage: Array, buffer: Buffer, offset_bytes: int = 0) -> None:
        """Wait for the queue, and fill a flat array from a buffer."""
        if storage.size:
            with driver_call("running kernels or copying their result"):
                target = storage.view(np.uint8)
                cl.enqueue_copy(self.queue, target, buffer, src_offset=offset_bytes, wait_for=self.last_launch)

    def download(self, buffer: Buffer, dtype: DType, count: int, offset: int = 0) -> Array:
        storage = np.empty(count, dtype)
        self.read_into(storage, buffer, offset * dtype.itemsize)
        return storage

    def poison(self, buffer: Buffer) -> None:
        """Fill a buffer with NaN, so that an element which a kernel fails to write, or reads too early, shows."""
        with driver_call("filling a buffer"):
            pattern = np.full(next(n for n in (16, 4, 2, 1) if buffer.size % n == 0), POISON, np.uint8)
            event = cl.enqueue_fill_buffer(self.queue, buffer, pattern, 0, buffer.size, wait_for=self.last_launch)
        if not self.in_order:
            self.last_launch = [event]

    def workspace(self, nbytes: int) -> Buffer:
        """The scratch buffer that all plans on this queue share, grown to at least this size."""
        if self._workspace is None or nbytes > self._workspace_bytes:
            self._workspace = None  # the driver frees it once the launches that use it have ended
            self._workspace, self._workspace_bytes = self.allocate(nbytes), nbytes
        return self._workspace

    def release_workspace(self) -> None:
        with self.lock:
            self._workspace = None

    def finish(self) -> None:
        with driver_call("running kernels"):
            self.queue.finish()
