"""The device time of back-to-back calls."""

import functools
import time
from collections.abc import Callable

import pyopencl as cl

from faltung import kernels
from faltung.plans import Launch, Plan
from faltung.runtime.device import Device, driver_call
from faltung.runtime.executable import Executable

_FIRST_ROUNDS, _MAX_ROUNDS = 2**17, 2**26  # of the delay kernel: about 0.3 ms and 150 ms
_POLLING_SECONDS = 2.0


@functools.lru_cache(maxsize=64)
def _delay(device: Device, rounds: int) -> Callable[[], list[cl.Event]]:
    launch = Launch("delay", kernels.read("delay.cl"), ("sink",), 1, 1, sizes={"ROUNDS": rounds})
    return functools.partial(Executable(device, Plan((launch,))), {"sink": device.allocate(4)}, [])


def _last_seen_running(gate: cl.Event) -> float | None:
    """After a blocking wait, a busy host may wake late, and the calls would seem to take no time."""
    seen, now = None, time.perf_counter()
    deadline = now + _POLLING_SECONDS
    while gate.command_execution_status > cl.command_execution_status.COMPLETE:  # an error is below that
        if now > deadline:
            return None
        seen, now = now, time.perf_counter()
    return seen


def _seconds(device: Device, call: Callable[[int], object], count: int, rounds: int) -> float | None:
    """None if the delay ended before the host had queued every call, or was not seen to end."""
    gate = _delay(device, rounds)()[0] if rounds else None
    device.queue.flush()
    start = time.perf_counter()
    for i in range(count):
        call(i)
    if gate is not None:
        device.queue.flush()
        if (opened := _last_seen_running(gate)) is None:
            return None
        start = opened
    device.queue.finish()
    return time.perf_counter() - start


def time_ms(device: Device, call: Callable[[int], object], count: int = 1) -> float:
    """The mean time of call(0) to call(count - 1), each of which enqueues work on the device. Warm up first.

    On a GPU the calls queue up behind a kernel that keeps it busy, so that the host's share is not counted. Calls
    too many for the driver to hold are timed without it: the host then waits for the device anyway.
    """
    with driver_call("timing kernels"):
        device.queue.finish()
        rounds = 0 if device.hardware.is_cpu else min(_FIRST_ROUNDS << (count // 8).bit_length(), _MAX_ROUNDS)
        while (seconds := _seconds(device, call, count, rounds)) is None:
            device.queue.finish()
            rounds = 4 * rounds if rounds < _MAX_ROUNDS else 0
    return 1e3 * seconds / count
