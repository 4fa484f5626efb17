"""Devices, and the cache of compiled programs."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support import python

import faltung
from faltung.runtime import timing

CONVOLVE = (
    "import faltung, numpy as np\nrun = lambda: faltung.conv(np.ones((2, 5), 'f4'), np.ones((1, 2, 3), 'f4')).sum()\n"
)


def test_without_a_device_the_error_names_the_command_that_gets_one():
    code = "from faltung.runtime import discovery; discovery.opencl_devices = tuple\n" + CONVOLVE + "run()"
    assert "There is no OpenCL device. To run on the CPU, install a runtime with: " in python(code).stderr


def test_programs_are_cached_and_a_damaged_one_is_a_miss(tmp_path):
    def compiles():
        done = python(CONVOLVE + "print(run())", FALTUNG_CUSTOM_CACHE_DIR=tmp_path, MIOPEN_LOG_LEVEL=5)
        assert done.stdout.strip() == "18.0", done.stderr
        return "Compiling" in done.stderr

    assert [compiles(), compiles()] == [True, False]
    for path in tmp_path.glob("faltung/*.bin"):
        path.write_bytes(path.read_bytes()[:200])
    assert compiles()


FORK = """
import os
run()
if os.fork() == 0:
    try:
        run()
    except faltung.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_forked_child_gets_an_error_instead_of_hanging():
    assert "spawn" in python(CONVOLVE + FORK, timeout=60).stdout


@pytest.mark.cpu
def test_overlapping_host_arrays_get_one_buffer_in_place(device, monkeypatch):
    monkeypatch.setitem(vars(device), "_takes_host_pointers", False)
    wrapped, wrap = [], device.wrap
    monkeypatch.setattr(device, "wrap", lambda storage, writable: wrapped.append(writable) or wrap(storage, writable))
    a = np.arange(16, dtype="f4").reshape(4, 4)
    np.testing.assert_array_equal(faltung.matmul(a, a), a @ a)
    assert wrapped == [False, True]


def test_another_queue_is_flushed_before_its_events_are_awaited(device):
    other = mock.Mock()
    assert device.events_of(SimpleNamespace(queue=other, events=["event"])) == ["event"]
    other.flush.assert_called_once()


def test_timing_stops_polling_a_kernel_that_does_not_end(monkeypatch):
    monkeypatch.setattr(timing, "_POLLING_SECONDS", 0.01)
    assert timing._last_seen_running(SimpleNamespace(command_execution_status=1)) is None
