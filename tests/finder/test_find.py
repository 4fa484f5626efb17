"""Finding, tuning, and choosing without measuring."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest
from nvidia_gpus import H100
from support import NHWC, Planted, nchw_only, problem, problems

import faltung
from faltung import finder, kernels, perfdb, solvers
from faltung.finder import farm
from faltung.finder.search import Search
from faltung.plans import Plan
from faltung.reference.naive import naive_plan

SMALL = "conv -n 2 -c 8 -H 10 -W 10 -k 8 -y 2 -x 2 -F 1"


def _stored_solvers():
    return {entry.solver for record in perfdb.all_records() for entry in record.entries}


@pytest.fixture
def no_measuring(monkeypatch):
    return lambda: monkeypatch.setattr(Search, "survey", lambda *_: pytest.fail("it measured"))


@pytest.mark.parametrize(
    "shape", ["-n 2 -c 8 -H 5 -W 7 -k 16", pytest.param("-n 256 -c 128 -H 28 -W 28 -k 512", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("direction", [1, 2, 4])
def test_an_nchw_only_solver_is_rejected_and_never_stored(shape, direction, plant, device):
    plant(Planted(nchw_only))
    layer = problem(f"convfp16 {shape} -y 1 -x 1 {NHWC} -F {direction}")
    ranking = finder.find(layer, device, finder.Request(tune=direction == 4, seconds=1))
    assert ranking.failures.keys() == {"nchw_only"}
    assert ranking.failures["nchw_only"].startswith("rejected: wrong result")
    assert ranking.stored
    assert "implicit_gemm" in _stored_solvers()
    assert "nchw_only" not in _stored_solvers()
    assert finder.immediate(layer, device.info).best.choice == ranking.best.choice


@pytest.mark.parametrize("scalars", ["--alpha 0", "--activation clipped_relu --activation_args 0"])
def test_scalars_that_hide_the_sums_do_not_hide_a_wrong_solver(scalars, plant, device):
    plant(Planted(nchw_only))
    layer = problem(f"{SMALL} {NHWC} {scalars}")
    assert finder.find(layer, device, finder.Request()).failures.keys() == {"nchw_only"}
    assert "nchw_only" not in _stored_solvers()


def test_a_second_find_reads_the_ranking_back(device, no_measuring):
    first = finder.find(problem(SMALL), device, finder.Request())
    assert {solution.origin for solution in first.solutions} == {"measured"}
    assert [s.time_ms for s in first.solutions] == sorted(s.time_ms for s in first.solutions)
    no_measuring()
    second = finder.find(problem(SMALL), device, finder.Request())
    assert [(s.choice, s.time_ms, s.origin) for s in second.solutions] == [
        (s.choice, s.time_ms, "database") for s in first.solutions
    ]


def test_a_record_serves_its_neighbours_but_no_other_layout(device):
    best = finder.find(problem(SMALL), device, finder.Request()).best
    neighbour = finder.immediate(problem(f"{SMALL} -W 11"), device.info).best
    assert (neighbour.origin, neighbour.choice) == ("neighbour", best.choice)
    assert finder.immediate(problem(f"{SMALL} -b 1"), device.info).best.origin == "hint"
    assert finder.immediate(problem(f"{SMALL} {NHWC}"), device.info).best.origin == "estimate"
    assert finder.immediate(problem(f"{SMALL} -W 1000"), device.info).best.origin == "estimate"


def test_another_drivers_or_an_older_kernels_record_is_a_hint(device, monkeypatch):
    best = finder.find(problem(SMALL), device, finder.Request()).best
    assert finder.immediate(problem(SMALL), replace(device.info, driver="newer")).best.origin == "hint"
    monkeypatch.setattr(best.solver, "revision", 99)
    assert finder.immediate(problem(SMALL), device.info).best.origin == "hint"
    assert finder.find(problem(SMALL), device, finder.Request()).best.origin == "measured"


def test_a_restricted_find_keeps_the_full_ranking(device, set_variables):
    finder.find(problem(SMALL), device, finder.Request())
    everyone = _stored_solvers()
    finder.find(problem(SMALL), device, finder.Request(fresh=True, workspace_limit=0))
    set_variables(MIOPEN_DEBUG_FIND_ONLY_SOLVER=85)
    restricted = finder.find(problem(SMALL), device, finder.Request(fresh=True))
    assert [solution.solver.id for solution in restricted.solutions] == [85]
    assert _stored_solvers() == everyone


def test_a_restricted_record_does_not_bind_free_calls(device):
    finder.find(problem(SMALL), device, finder.Request(solver=solvers.solver_named(85)))
    assert finder.immediate(problem(SMALL), device.info).best.solver.id != 85


@pytest.mark.parametrize(
    ("variables", "records"),
    [
        ({}, 0),
        ({"MIOPEN_FIND_MODE": "FAST"}, 0),
        ({"MIOPEN_FIND_MODE": "3"}, 1),
        ({"MIOPEN_FIND_ENFORCE": "DB_CLEAN"}, 0),
    ],
)
def test_a_library_call_searches_only_when_asked(variables, records, set_variables):
    set_variables(**variables)
    y = faltung.conv(np.ones((2, 8, 10, 10), "f4"), np.ones((8, 8, 2, 2), "f4"))
    assert (y == 32).all()
    assert len(perfdb.all_records()) == records


def test_find_enforce_tunes_once(device, set_variables, no_measuring):
    set_variables(MIOPEN_FIND_ENFORCE="search", MIOPEN_DEBUG_TUNING_ITERATIONS_MAX=2)
    assert finder.find(problem(SMALL), device, finder.Request()).best.tuned
    no_measuring()
    assert finder.find(problem(SMALL), device, finder.Request()).best.origin == "database"


def test_a_hopeless_solver_is_not_run(device, plant):
    class Slow(Planted):
        def estimate_ms(self, *_):
            return 1e6

    plant(Slow(nchw_only))
    assert finder.find(problem(SMALL), device, finder.Request()).skipped == {"nchw_only": 1e6}


def test_an_interrupted_search_keeps_what_it_has(device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "tune", interrupt)
    with pytest.raises(KeyboardInterrupt):
        finder.find(problem(SMALL), device, finder.Request(tune=True))
    assert [any(entry.tuned for entry in record.entries) for record in perfdb.all_records()] == [False]


class Unbuildable(solvers.Solver):
    name = "unbuildable"

    def estimate_ms(self, *_):
        return 1e-9

    def plan(self, problem, device, config):
        return Plan((replace(naive_plan(problem, device).launches[0], source="kernel void naive_images(oops) {\n"),))


def test_a_failed_build_fails_neither_a_call_nor_find(plant, device):
    plant(Unbuildable())
    x, w = np.ones((2, 8, 10, 10), "f4"), np.ones((8, 8, 2, 2), "f4")
    assert (faltung.conv(x, w) == 32).all()
    with pytest.raises(faltung.NoSolverError, match=r"(?s)unbuildable: .*did not compile.*error"):
        faltung.conv(x, w, solver="unbuildable")
    assert "did not compile" in faltung.find(x, w).failures["unbuildable"]


@pytest.mark.parametrize(
    "device_info",
    [
        H100,
        replace(H100, features=frozenset()),
        replace(H100, is_cpu=True, compute_units=2, vector_width=8, local_bytes=2**18, features=frozenset()),
    ],
)
def test_fifty_image_sizes_take_three_configurations_at_most(device_info):
    sizes = [(64 + 8 * i, 512 - 5 * i) for i in range(50)]
    layers = [problem(f"convfp16 -n 1 -c 128 -k 128 -p 1 -q 1 -H {h} -W {w} -F 1") for h, w in sizes]
    assert len({str(next(finder.candidates(finder.Ranking(layer), device_info)).choice) for layer in layers}) <= 3


@pytest.mark.parametrize("flags", ["-c 96 -k 96 -g 96", "-c 128 -k 128 -g 32", "-c 3 -k 32", f"-c 32 -k 32 {NHWC}"])
@pytest.mark.parametrize("direction", [1, 4])
def test_a_layer_keeps_its_tiles_at_new_sizes(flags, direction):
    sizes = [(16 + 8 * i, 24 + 8 * (i * 7 % 50)) for i in range(50)]
    layers = [problem(f"convfp16 -n 2 {flags} -p 1 -q 1 -H {h} -W {w} -F {direction}") for h, w in sizes]
    plans = [next(finder.candidates(finder.Ranking(layer), H100)).choice.plan(layer, H100) for layer in layers]
    main_launches = (max(plan.launches, key=lambda launch: len(launch.source)) for plan in plans)
    assert len({str(launch.defines) for launch in main_launches}) <= 4


@pytest.mark.parametrize("direction", [1, 4])
def test_the_chunks_and_sizes_of_a_cpu_layer_share_programs(direction):
    cpu = replace(H100, is_cpu=True, compute_units=2, vector_width=16, local_bytes=2**18, features=frozenset())
    layers = [problem(f"conv -n 2 -c 128 -k 128 -p 1 -q 1 -H {20 + 5 * i} -W 130 -F {direction}") for i in range(50)]
    plans = [next(finder.candidates(finder.Ranking(layer), cpu)).choice.plan(layer, cpu) for layer in layers]
    assert len({kernels.program_text(launch) for plan in plans for launch in plan.launches}) <= 8


def test_no_valid_problem_falls_to_the_naive_solver():
    for flags in ("-c 1 -k 1 -n 1 -H 3 -W 3", "-c 7 -k 7 -g 7 -u 9 -l 5", "-_ 3 -c 2 -k 6 -g 2 -m trans -# 3"):
        for each in problems(f"conv {flags}") + problems(f"convfp64 {flags}"):
            assert not finder.immediate(each, H100.limited(0)).best.solver.is_last_resort


def _crasher():
    class Crasher(solvers.Solver):  # local, so that it travels to the workers by value
        name = "crasher"

        def estimate_ms(self, *_):
            return 1e-9

        def plan(self, problem, device, config):
            class Deadly(Plan):
                @property
                def scratch_bytes(self):
                    os._exit(9)

            return Deadly(naive_plan(problem, device).launches)

    return Crasher()


def test_tuning_survives_a_crash_and_resumes(plant, set_variables):
    set_variables(FALTUNG_DEBUG_TUNING_ITERATIONS_MAX=1)
    crasher = plant(_crasher())
    (outcome,) = farm.tune_all([problem(SMALL)], seconds=5, fresh=False, budget=None, scheduler=None)
    assert (outcome.status, "crasher crashed" in outcome.note) == (farm.TUNED, True)
    assert 0 < outcome.time_ms < math.inf
    set_variables(FALTUNG_DISABLE_SOLVERS=crasher.name)
    assert [o.status for o in farm.tune_all([problem(SMALL)], 5, False, None, None)] == [farm.KNOWN]


def test_a_cluster_finishes_although_a_worker_is_killed(set_variables):
    distributed = pytest.importorskip("distributed")
    set_variables(FALTUNG_DEBUG_TUNING_ITERATIONS_MAX=1, FALTUNG_DEBUG_FIND_ONLY_SOLVER="implicit_gemm")
    layers = [problem(f"{SMALL} -W {width}") for width in range(10, 16)]
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        outcomes = farm.tune_all(layers, 5, False, None, cluster.scheduler_address)
        first = next(outcomes)
        for nanny in list(cluster.workers.values())[:1]:
            os.kill(nanny.pid, 9)
        assert [outcome.status for outcome in (first, *outcomes)] == [farm.TUNED] * len(layers)
    assert len(perfdb.all_records()) == len(layers)
