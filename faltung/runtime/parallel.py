"""Compiling many programs at once, in processes of their own. Threads give no speed-up on any driver tried."""

import contextlib
import functools
import multiprocessing
import signal
import time
from collections.abc import Iterable, Iterator
from concurrent import futures
from multiprocessing import resource_tracker
from typing import Any

import pyopencl as cl

from faltung import kernels, settings
from faltung.errors import BuildError
from faltung.plans import Plan
from faltung.runtime import programs
from faltung.runtime.device import Device
from faltung.runtime.discovery import opencl_devices

_IDLE_SECONDS = 30  # until a worker, which holds a context on the device, exits
_MAX_WORKERS = 16


@functools.cache
def _worker_context(identity: tuple[str, str]) -> cl.Context:
    return cl.Context([next(device for device in opencl_devices() if _identity(device) == identity)])


def _identity(device: cl.Device) -> tuple[str, str]:
    return device.platform.name, device.name


def _compile(identity: tuple[str, str], text: str) -> bytes | None:
    """None leaves the program to the caller, who meets its error, or has a context where no further one fits."""
    with contextlib.suppress(BuildError, cl.Error):
        context = _worker_context(identity)
        return programs.compile_text(context, context.devices[0], text)[1]
    return None


def worker_count() -> int:
    import loky  # slow to import, and plain calls do without

    return settings.current().compile_parallel_level or min(int(loky.cpu_count()), _MAX_WORKERS)


def worker_pool() -> Any:
    import loky

    return loky.get_reusable_executor(max_workers=worker_count(), timeout=_IDLE_SECONDS)


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    """Processes that start in here never get Ctrl-C, so they print no traceback. Their parent ends them."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):  # not on Windows
            resource_tracker.ensure_running()  # whose start, along with the first worker's, would unblock the signal
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def precompile(device: Device, plans: Iterable[Plan], seconds: float = 600.0) -> list[Plan]:
    """Compile the plans' programs side by side, in order, for at most this long.

    Returns the plans that killed a compiler. They are not safe to load in this process.
    """
    deadline = time.monotonic() + seconds
    wanted = [(plan, {kernels.program_text(launch) for launch in plan.launches}) for plan in plans]
    texts = dict.fromkeys(text for _, needs in wanted for text in needs)
    missing = [text for text in texts if not programs.is_built(device.context, device.handle, text)]
    if len(missing) < 2 or multiprocessing.current_process().daemon:  # which may have no children
        return []
    crashed = _compile_all(device, missing, deadline)
    # One dead worker fails every job in flight, so the suspects go again, one at a time.
    fatal = {text for text in crashed if _compile_all(device, [text], deadline)}
    return [plan for plan, needs in wanted if needs & fatal]


def _compile_all(device: Device, texts: list[str], deadline: float) -> list[str]:
    """Returns the texts whose worker died."""
    pool, jobs, crashed = worker_pool(), {}, []
    try:
        with starting_workers():
            for text in texts:
                jobs[pool.submit(_compile, _identity(device.handle), text)] = text
        for job in futures.as_completed(jobs, timeout=max(deadline - time.monotonic(), 0)):
            if job.exception() is not None:
                crashed.append(jobs[job])
            elif (binary := job.result()) is not None:
                programs.program(device.context, device.handle, jobs[job], binary)
    except TimeoutError:
        pass
    finally:
        if not all(job.done() for job in jobs):  # out of time, or interrupted
            pool.shutdown(wait=False, kill_workers=True)
    return crashed
