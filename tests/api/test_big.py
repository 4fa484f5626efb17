"""Tensors past 2**31 elements or bytes."""

import pytest
from support import problem

from faltung.api import runs

BIG = {
    "bytes_past_32_bits": "convbfp16 -_ 3 -n 1 -c 16 -! 124 -H 1282 -W 722 -k 16 -@ 1",
    "exactly_2_to_the_31": "conv -_ 3 -n 1 -c 32 -! 512 -H 512 -W 256 -k 1 -@ 1 -y 1 -x 1",
    "one_huge_image": "conv -n 1 -c 2 -H 32800 -W 32800 -k 2 -g 2 -p 1 -q 1",
    "batch_crosses_the_boundary": "convbfp16 -n 64 -c 128 -H 513 -W 513 -k 128 -u 2 -v 2",
}


@pytest.mark.big
@pytest.mark.parametrize("name", BIG)
def test_big_tensors_are_right_to_the_last_element(name, device):
    options = runs.RunOptions(immediate=True, iterations=0, references=(runs.DEVICE, runs.SAMPLES))
    report = runs.run_problem(problem(f"{BIG[name]} -F 1"), device, options)
    assert not report.ranking.best.solver.is_last_resort
    assert report.passed, report.verdicts
