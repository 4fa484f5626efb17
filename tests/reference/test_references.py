"""The references against PyTorch, and the error measures against planted faults."""

import numpy as np
import pytest
from support import NHWC, Planted, dropped_split, dropped_tap, problems, run_plan, torch_results, wrong_border

from benchmarks.peer import as_array
from faltung.reference import cpu
from faltung.reference.accuracy import Tolerance, compare
from faltung.reference.data import sample_inputs
from faltung.reference.guards import stray_accesses
from faltung.reference.naive import naive_plan

LAYERS = [
    "-n 2 -c 6 -H 9 -W 11 -k 4 -y 2 -x 3 -l 3 -v 2 -p 1 -q 2 -g 2",
    f"-n 2 -c 5 -H 8 -W 7 -k 10 -g 5 -p 1 -q 1 -u 2 {NHWC}",
    "-n 2 -c 4 -H 5 -W 4 -k 6 -g 2 -y 4 -u 2 -v 3 -p 1 -X 2 -j 2 -m trans",
    "-_ 3 -n 1 -c 3 -! 5 -H 6 -W 4 -k 2 -@ 2 -$ 1 -# 2 -q 3",
    "-_ 1 -n 3 -c 2 -W 20 -k 3 -x 4 -q 3 --pad_w_after 0",
]


@pytest.mark.parametrize("flags", LAYERS)
def test_cpu_reference_matches_pytorch(flags):
    forward, *gradients = problems(f"convfp64 {flags}")
    storage = {**sample_inputs(gradients[0]), **sample_inputs(forward)}
    x, w, dy = (as_array(forward, tensor, storage[tensor.buffer]) for tensor in (forward.x, forward.w, forward.y))
    axes = slice(3 - forward.rank, None)
    expected = torch_results(
        x,
        w,
        dy,
        stride=forward.stride[axes],
        padding=list(zip(forward.padding, forward.padding_after, strict=True))[axes],
        dilation=forward.dilation[axes],
        groups=forward.groups,
        transposed=forward.transposed,
        output_padding=(0, 2) if forward.transposed else 0,
    )
    for problem, wanted in zip((forward, *gradients), expected, strict=True):
        sums = cpu.convolve(problem, storage)
        stored = sums.transpose(problem.result.order).reshape(-1)
        np.testing.assert_allclose(as_array(problem, problem.result, stored), wanted, atol=1e-13)
        everywhere = np.indices(sums.shape).reshape(6, -1).T
        np.testing.assert_allclose(cpu.convolve_at(problem, storage, everywhere), sums.reshape(-1), atol=1e-13)


@pytest.mark.parametrize("suffix", ["", "fp16", "bfp16", "int8"])
@pytest.mark.parametrize("fault", [dropped_tap, wrong_border, dropped_split])
def test_planted_faults_fail_on_both_references(fault, suffix, device):
    for problem in problems(f"conv{suffix} -n 16 -c 256 -H 7 -W 7 -k 64 -p 1 -q 1"):
        trial, _ = run_plan(problem, Planted(fault).plan(problem, device.info, {}), device)
        on_host, on_device = trial.against_cpu_reference(), trial.against_device_reference()
        assert not on_host.passed
        assert not on_device.passed
        assert on_host.worst_share > 10


def test_one_wrong_element_fails_although_the_rms_error_passes():
    expected = np.random.default_rng(0).standard_normal((100, 1000))
    actual = expected.copy()
    actual[7, 9] += 0.01
    verdict = compare(actual, expected, Tolerance(5e-4, 2**-11, 2**-12, 1.0))
    assert (verdict.rms_error < verdict.rms_limit, verdict.passed, verdict.worst_index) == (True, False, (7, 9))


def test_test_data_has_zero_mean_and_sums_near_one():
    (problem,) = problems("conv -n 4 -c 64 -H 12 -W 12 -k 32 -F 1")
    inputs = sample_inputs(problem)
    assert all(abs(array.mean()) < 0.02 * array.std() for array in inputs.values())
    assert cpu.convolve(problem, inputs).std() == pytest.approx(1, abs=0.05)


def test_guards_catch_a_write_past_the_end(device):
    small, large = (problems(f"conv -n {n} -c 1 -H 4 -W 4 -k 1 -F 1")[0] for n in (2, 3))
    trial, _ = run_plan(small, naive_plan(small, device.info), device)
    _, overrunning = run_plan(large, naive_plan(large, device.info), device)
    trial.inputs["x"] = sample_inputs(large)["x"]
    assert any("stray bytes" in fault and "of y" in fault for fault in stray_accesses(trial, overrunning))
