"""Interruptions, shortages and hostile surroundings end in a result or a clear message, never in a hang."""

import os
import signal
import subprocess
import sys
import time
from concurrent import futures
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from support import STYLES, problem, python

import faltung
from faltung import finder, kernels
from faltung.runtime import discovery, nvidia, parallel, probes, programs
from faltung.solvers import solver_named

NAIVE = solver_named("ConvDirectNaiveConvFwd")
CONVOLVE = "import faltung, numpy as np; print(faltung.conv(np.ones((2, 5), 'f4'), np.ones((1, 2, 3), 'f4')).sum())"


@pytest.fixture
def interruptible():
    """Children inherit an ignored SIGINT, which is how a shell starts a job in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("words", ["conv -n 8 -c 64 -H 56 -W 56 -k 64 -t 1 -i 1000000 -V 0 -S 0", "tune -"])
def test_ctrl_c_ends_the_driver_promptly(words, interruptible):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-m", "faltung", *words.split()], process_group=0, **pipes) as driver:
        driver.stdin.write("".join(f"conv -n 8 -c 64 -H {56 + i} -W 56 -k 64\n" for i in range(30)))
        driver.stdin.close()
        time.sleep(5)
        assert driver.poll() is None, driver.stderr.read()
        os.killpg(driver.pid, signal.SIGINT)
        try:
            assert driver.wait(20) != 0
        finally:
            driver.kill()
        assert driver.stderr.read().strip() in ("", "Aborted!")


def test_ctrl_c_passes_a_worker_by(interruptible):
    code = "import os, signal; os.kill(os.getpid(), signal.SIGINT); print('still here')"
    with parallel.starting_workers():
        assert python(code).stdout == "still here\n"
    assert "KeyboardInterrupt" in python(code).stderr


def test_a_result_too_large_is_refused_with_both_sizes():
    x, w = np.broadcast_to(np.float32(1), (2**14, 1, 2**12, 2**12)), np.ones((64, 1, 1, 1), np.float32)
    with pytest.raises(faltung.OutOfMemoryError, match=r"70,368,744,177,664 bytes.* [\d,]{9,}"):
        faltung.conv(x, w)


def test_a_device_that_runs_out_of_memory_says_so_and_goes_on(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(device, "hardware", replace(device.hardware, max_buffer_bytes=2**20))
        with pytest.raises(faltung.OutOfMemoryError, match="at most 1,048,576"):
            device.allocate(2**21)
    assert faltung.conv(np.ones((2, 5), "f4"), np.ones((1, 2, 3), "f4")).sum() == 18


def _out_of_memory(*arguments):
    raise cl.RuntimeError(cl._cl._ErrorRecord("", cl.status_code.OUT_OF_HOST_MEMORY, "Context"))


def test_a_device_too_full_to_open_says_so(monkeypatch):
    monkeypatch.setattr(cl, "Context", _out_of_memory)
    with pytest.raises(faltung.OutOfMemoryError, match=r"opening .*OUT_OF_HOST_MEMORY"):
        discovery._open.__wrapped__(0)


def test_solvers_are_not_blamed_when_no_worker_fits_the_device(device, monkeypatch, set_variables, tmp_path):
    set_variables(FALTUNG_CUSTOM_CACHE_DIR=tmp_path)
    monkeypatch.setattr(programs, "_programs", {})
    monkeypatch.setattr(parallel, "_worker_context", _out_of_memory)
    with futures.ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(parallel, "worker_pool", lambda: pool)
        ranking = finder.find(problem("conv -n 1 -c 3 -H 5 -W 5 -k 2"), device, finder.Request(solver=NAIVE))
    assert (ranking.failures, ranking.best.solver) == ({}, NAIVE)


def test_a_full_gpu_does_not_turn_a_vendor_path_off(monkeypatch):
    monkeypatch.setattr(probes, "_gives", lambda *arguments, **defines: nvidia._check(2, "cuDevicePrimaryCtxRetain"))
    hopper = SimpleNamespace(is_nvidia=True, handle=SimpleNamespace(compute_capability_major_nv=9))
    with pytest.raises(faltung.OutOfMemoryError, match="ran out of memory"):
        probes.run_probes(hopper)


LEVEL = """
import sys, faltung, numpy as np
from faltung.runtime import get_device

def resident_bytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

w, sizes = np.ones((8, 8, 3), "f4"), []
for round in range(int(sys.argv[1])):
    for length in range(20, 1020):
        assert faltung.conv(np.ones((2, 8, length), "f4"), w)[1, 7, -1] == 24
    sizes.append(resident_bytes() + sum(nbytes for _, nbytes in get_device()._scratch.values()))
print(sizes[-1] - sizes[1])
"""


def test_memory_stays_level_over_a_thousand_shapes(request):
    done = python(LEVEL, 100 if request.config.getoption("--big") else 12)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 2**22


def test_processes_that_build_the_same_kernels_at_once_all_succeed(tmp_path):
    with futures.ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: python(CONVOLVE, FALTUNG_CUSTOM_CACHE_DIR=tmp_path), range(8)))
    assert [done.stdout.strip() for done in runs] == ["18.0"] * 8, runs


def test_no_dependency_needs_a_home(tmp_path):
    (blocked := tmp_path / "file").touch()
    done = python(CONVOLVE, HOME=blocked, XDG_CACHE_HOME=blocked, FALTUNG_HOME="", FALTUNG_CUSTOM_CACHE_DIR="")
    assert done.stdout.strip() == "18.0", done.stderr


def test_another_driver_does_not_get_a_cached_program(device):
    class Updated:
        driver_version = "another"

        def __getattr__(self, name):
            return getattr(device.handle, name)

    assert programs.cache.file_for(Updated(), "text") != programs.cache.file_for(device.handle, "text")


@pytest.mark.parametrize("style", ["cpu", "gpu"])
def test_portable_programs_need_neither_opencl_2_nor_half_arithmetic(style):
    layer = problem("convfp16 -n 2 -c 8 -H 28 -W 28 -k 8")
    plans = [s.choice.plan(layer, STYLES[style]) for s in finder.immediate(layer, STYLES[style]).solutions]
    texts = [kernels.program_text(launch) for plan in plans for launch in plan.launches]
    assert len(texts) > 5
    assert "-cl-std=CL1.2" in programs._OPTIONS
    assert not any("cl_khr_fp16" in text for text in texts)
