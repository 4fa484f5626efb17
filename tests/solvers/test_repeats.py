"""On a GPU, every configuration of every solver stays within its buffers, and gives the same bits each time."""

import pytest
from support import NHWC, problems

from faltung.reference.guards import stray_accesses
from faltung.reference.trial import Trial
from faltung.runtime import Executable, precompile
from faltung.solvers import Choice, all_solvers

RUNS = 20
LAYERS = (
    f"convfp16 -n 5 -c 56 -H 27 -W 28 -k 56 -p 1 -q 1 {NHWC} -F 5",
    "convbfp16 -n 5 -c 16 -H 27 -W 28 -k 16 -p 1 -q 1 -F 5",
    "conv -n 5 -c 72 -H 13 -W 14 -k 40 -p 1 -q 1 -F 5",
    f"convfp16 -n 5 -c 8 -H 27 -W 28 -k 8 -p 1 -q 1 {NHWC} -F 5",
    f"convfp16 -n 5 -c 40 -H 27 -W 28 -k 40 -g 40 -p 1 -q 1 {NHWC} -F 5",
    "convbfp16 -n 5 -c 32 -H 27 -W 28 -k 32 -p 1 -q 1 -F 5",
    "convfp16 -n 5 -c 40 -H 13 -W 14 -k 40 -g 40 -p 1 -q 1 -F 5",
    f"convint8 -n 5 -c 40 -H 27 -W 28 -k 40 -g 40 -p 1 -q 1 {NHWC} -F 1",
    "conv -n 5 -c 3 -H 13 -W 14 -k 3 -p 1 -q 1 -F 7",
)


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("solver", all_solvers(), ids=lambda solver: solver.name)
def test_every_configuration_is_safe_and_repeatable(solver, device):
    """Each runs on the first of the layers that it suits."""
    cases = {}
    for problem in (problem for layer in LAYERS for problem in problems(layer)):
        for config in () if solver.refusals(problem, device.info) else solver.configs(problem, device.info):
            cases.setdefault(config, (problem, Choice(solver, config).plan(problem, device.info)))
    if not cases:
        pytest.skip("not for this device")
    assert not precompile(device, [plan for _, plan in cases.values()])
    trials = {problem: Trial(problem, device) for problem in {problem for problem, _ in cases.values()}}
    for config, (problem, plan) in cases.items():
        trial, executable, results = trials[problem], Executable(device, plan), set()
        for _ in range(RUNS):
            trial.run(executable)
            results.add(trial.result().tobytes())
        assert trial.against_cpu_reference().passed, config
        assert (len(results), stray_accesses(trial, executable)) == (1, []), config
