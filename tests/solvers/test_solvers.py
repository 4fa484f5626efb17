"""Every registered solver against both references, on edge shapes and on a seeded matrix."""

import random
from dataclasses import replace

import pytest
from edges import EDGES, layouts_of
from nvidia_gpus.emulator import Emulated
from support import STYLES, problems, run_plan

from faltung import finder
from faltung.problem.command import driver_command
from faltung.reference.guards import stray_accesses
from faltung.reference.trial import Trial
from faltung.runtime import Executable
from faltung.solvers import Choice, all_solvers, solver_named, workspace_refusal

TYPES = {"": "float32", "fp16": "float16", "bfp16": "bfloat16", "int8": "int8", "fp64": "float64"}
EMULATED_MS = 0.15  # which the emulator takes several seconds over


def _takes(solver, problem, style):
    """NVIDIA's instructions are emulated for the solvers that cannot do without them."""

    def meets(device):
        return not any(check(problem.canonical, device) for check in solver.requires)

    return meets(STYLES[style]) and not (STYLES[style].features and meets(STYLES["gpu"]))


def _cases():
    """For each solver, style and edge: every direction that it takes, in a type and layout drawn from a seed."""
    taken = set()
    for solver in all_solvers():
        for edge, flags in EDGES.items():
            variants = [
                (suffix, layout) for suffix in ("", "", "fp16", "bfp16", *TYPES) for layout in layouts_of(flags)
            ]
            for style in STYLES:
                for direction in 1, 2, 4:
                    random.Random(f"{solver.name} {edge} {style} {direction}").shuffle(variants)
                    for suffix, layout in (v for v in variants if v[0] != "int8" or direction == 1):
                        (problem,) = problems(f"conv{suffix} {flags} {layout} -F {direction}")
                        if _takes(solver, problem, style):
                            marks = [getattr(pytest.mark, name) for name in (solver.family.name.lower(), TYPES[suffix])]
                            name = f"{solver.name}-{edge}-{problem.direction}-{style}"
                            taken.add(edge)
                            marks += [pytest.mark.nvidia] * bool(STYLES[style].features)
                            yield pytest.param(solver, problem, style, id=name, marks=[*marks, pytest.mark.sampled])
                            break
    assert taken == set(EDGES), "no solver takes some edge"


def _at_another_size(problem, solver, config, info, draw):
    flags = f"-n {draw.choice([1, 9])} -W {problem.x.shape[-1] + draw.choice([1, 40])}"
    if problem.rank > 1:
        flags += f" -H {problem.x.shape[-2] + draw.choice([0, 30])}"
    if "_strides" in driver_command(problem):
        return None
    other = problems(f"{driver_command(problem)} {flags}")[0].canonical
    return other if not solver.refusals(other, info) and config in solver.space_for(other, info) else None


@pytest.mark.parametrize(("solver", "problem", "style"), list(_cases()))
def test_solver_matches_both_references(solver, problem, style, device, request):
    draw = random.Random(request.node.name + str(request.config.getoption("--seed")))
    info, styled = device.info, STYLES[style]
    is_emulated = bool(info.is_cpu and styled.features)
    if info.is_cpu and not styled.is_cpu:
        info = styled
    elif style == "ampere":
        info = replace(info, features=info.features & styled.features)
    info = replace(info, wide_indices=draw.random() < 0.15)
    if info.is_cpu:  # NEON, AVX2 and AVX-512, whatever this machine has
        info = replace(info, vector_width=draw.choice([4, 8, 16]))
    if refusals := solver.refusals(problem, info):
        pytest.skip(str(refusals[0]))
    configs = solver.configs(problem, info)
    if is_emulated:
        configs = [config for config in configs if Choice(solver, config).estimate_ms(problem, info) < EMULATED_MS]
    choice = Choice(solver, draw.choice(configs or pytest.skip("too long to emulate")), pinned=draw.random() < 0.3)
    if draw.random() < 0.3:
        choice = replace(choice, tiled_like=_at_another_size(problem, solver, choice.config, info, draw))
    limited = info.limited(draw.choice([None, None, 0, 2**17]))
    plan = choice.plan(problem, limited)
    if workspace_refusal(plan, limited):
        plan = choice.plan(problem, info)
    trial, executable = Trial(problem, device), (Emulated if is_emulated else Executable)(device, plan)
    trial.run(executable)
    rerun = f"faltung {driver_command(problem)} with {choice}"
    assert trial.cpu_reference.any(), "an all-zero reference proves nothing"
    assert (verdict := trial.against_cpu_reference()).passed, f"{rerun}: {verdict}"
    assert stray_accesses(trial, executable) == [], rerun
    if draw.random() < 0.2:
        assert (verdict := trial.against_device_reference()).passed, f"{rerun}: {verdict}"


@pytest.mark.cpu
@pytest.mark.parametrize(
    "command",
    [
        "conv -n 2 -c 24 -H 3 -W 3 -k 51 -g 3 -F 1",
        "convbfp16 -n 2 -c 17 -H 1 -W 1 -k 1 -y 1 -x 1 -v 2 -F 2 --bias_type float32",
        "convfp64 -n 2 -c 64 -H 1 -W 1 -k 64 -y 1 -x 1 -F 1 --scale_type float64",
    ],
)
def test_a_register_tile_of_one_pixel_is_right(command, device):
    """Its number of runs is a constant, which sends a compiler down other paths."""
    (problem,), solver = problems(command), solver_named("register_tiles")
    trial, _ = run_plan(problem, Choice.best_guess(solver, problem, device.info).plan(problem, device.info), device)
    assert (verdict := trial.against_cpu_reference()).passed, verdict


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        ("conv -n 2 -c 300 -H 9 -W 13 -k 21 -F 1 -b 1", ["register_tiles"]),
        ("conv -n 2 -c 21 -H 9 -W 13 -k 30 -F 2", ["transform_lines", "register_tiles"]),
        ("conv -n 1 -c 19 -H 9 -W 11 -k 500 -u 2 -v 2 -F 1", ["add_splits", "register_tiles"]),
        ("convfp16 -n 1 -c 19 -H 9 -W 11 -k 500 -u 2 -v 2 -F 1", ["add_splits", "transform_lines", "register_tiles"]),
        ("convbfp16 -n 2 -c 19 -H 8 -W 69 -k 21 -u 3 -v 2 -F 1", ["transform_lines", "register_tiles"]),
        ("conv -n 2 -c 19 -H 8 -W 69 -k 21 -u 2 -v 2 -F 4", ["register_weights"]),
    ],
)
def test_a_cpu_reads_1x1_layers_along_their_pixels(flags, kernels, device):
    (problem,), solver = problems(f"{flags} -y 1 -x 1"), solver_named("register_tiles")
    plan = Choice.best_guess(solver, problem, device.info).plan(problem, device.info)
    trial, executable = run_plan(problem, plan, device)
    assert [launch.kernel for launch in plan.launches[: len(kernels)]] == kernels
    assert (verdict := trial.against_cpu_reference()).passed, verdict
    assert stray_accesses(trial, executable) == []


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("flags", "units", "by_pixels"),
    [
        ("-n 2 -c 16 -H 37 -W 41 -k 16 -F 1", 2, True),
        ("-n 3 -c 19 -H 37 -W 41 -k 11 -F 2", 7, True),
        ("-n 1 -c 64 -H 9 -W 9 -k 64 -F 1", 2, False),
    ],
)
def test_cores_keep_their_pixels_through_winograd_unless_weights_are_many(flags, units, by_pixels, device):
    (problem,), info = problems(f"conv {flags} -p 1 -q 1"), replace(device.info, compute_units=units)
    plan = Choice.best_guess(solver_named("winograd_4x4"), problem, info).plan(problem, info)
    (product,) = (launch for launch in plan.launches if launch.kernel == "register_tiles")
    assert (product.defines["NEAR_GROUPS"], product.groups >= 36 * units) == (by_pixels, by_pixels)
    trial, executable = run_plan(problem, plan, device)
    assert (verdict := trial.against_cpu_reference()).passed, verdict
    assert stray_accesses(trial, executable) == []


@pytest.mark.nvidia
@pytest.mark.parametrize("edge", ["depthwise", "depthwise_strided", "depthwise_transposed", "depthwise_volume"])
def test_int8_rows_that_share_words_are_exact(edge, device):
    (problem,) = problems(f"convint8 {EDGES[edge]} {layouts_of(EDGES[edge])[1]} -F 1")
    info, runner = (STYLES["ampere"], Emulated) if device.info.is_cpu else (device.info, Executable)
    solver, trial = solver_named("depthwise_strips"), Trial(problem, device)
    widest = max(solver.configs(problem.canonical, info), key=lambda config: config.lanes)
    trial.run(runner(device, Choice(solver, widest).plan(problem, info)))
    assert (verdict := trial.against_cpu_reference()).passed, verdict


def test_wide_indices_read_the_padding_from_inside_the_tensor(device):
    """NVIDIA's assembler 13.0 makes this program fault, unless STAND_IN hides its zeros."""
    (problem,), solver = problems(f"convint8 {EDGES['depthwise_multiplier']} -F 1"), solver_named("direct")
    info = replace(STYLES["gpu"] if device.info.is_cpu else device.info, wide_indices=True)
    config = next(c for c in solver.configs(problem, info) if (c.item_k, c.item_w, c.size) == (3, 16, 128))
    trial, _ = run_plan(problem, Choice(solver, config, pinned=True).plan(problem, info), device)
    assert (verdict := trial.against_cpu_reference()).passed, verdict


def test_a_weight_gradients_residual_may_lie_otherwise_than_the_result(device):
    flipped = "--residual_type float32 --residual_strides 0,45,-9,0,3,1,36"
    (problem,) = problems(f"conv -n 2 -c 5 -H 6 -W 6 -k 17 -F 4 {flipped}")
    for solver in (solver for solver in all_solvers() if not solver.refusals(problem, device.info)):
        trial, _ = run_plan(problem, Choice.best_guess(solver, problem, device.info).plan(problem, device.info), device)
        assert (verdict := trial.against_cpu_reference()).passed, f"{solver}: {verdict}"


def test_a_plan_can_leave_a_weight_gradient_unrounded(device):
    (narrow,), (wide,) = (problems(f"convbfp16 {EDGES['long_sums']} -F 4 {x}") for x in ("", "--result_type float32"))
    plans = (solution.choice.plan(narrow, device.info) for solution in finder.immediate(narrow, device.info).solutions)
    unrounded = [plan.unrounded() for plan in plans if plan.unrounded()]
    assert unrounded
    for plan in unrounded:
        trial, _ = run_plan(wide, plan, device)
        assert trial.against_cpu_reference().rms_error < 1e-5
