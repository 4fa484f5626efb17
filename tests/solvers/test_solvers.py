"""Every registered solver against both references, on edge shapes and on a seeded matrix."""

import random
from dataclasses import replace

import pytest
from nvidia_gpus import A100, H100
from nvidia_gpus.emulator import Emulated
from support import NDHWC, NHWC, problems

from faltung.problem.command import driver_command
from faltung.reference.guards import stray_accesses
from faltung.reference.trial import Trial
from faltung.runtime import Executable
from faltung.solvers import Choice, all_solvers, workspace_refusal

EDGES = {
    "plain_layer": "-n 2 -c 64 -H 9 -W 12 -k 72 -p 1 -q 1",
    "ragged_tiles": "-n 3 -c 67 -H 13 -W 11 -k 131 -p 1 -q 1",
    "pointwise": "-n 3 -c 136 -H 6 -W 8 -k 264 -y 1 -x 1",
    "pointwise_long_rows": "-n 3 -c 70 -H 10 -W 12 -k 100 -y 1 -x 1 --bias_type float32",
    "even_stride": "-n 3 -c 24 -H 12 -W 16 -k 40 -p 1 -q 1 -u 2 -v 2 --residual_type float32",
    "stride_skips_inputs": "-n 2 -c 8 -H 7 -W 8 -k 8 -y 2 -x 2 -u 3 -v 3",
    "stride_and_dilation_share_a_factor": "-n 2 -c 16 -H 15 -W 14 -k 8 -u 2 -v 4 -l 2 -j 6 -p 2 -q 5",
    "stride_beyond_the_image": "-n 2 -c 8 -H 2 -W 3 -k 8 -u 5 -v 4 -p 1 -q 2",
    "window_wholly_in_padding": "-n 2 -c 5 -H 4 -W 5 -k 3 -p 3 -q 4",
    "axes_not_interchangeable": "-n 1 -c 4 -H 9 -W 11 -k 6 -y 2 -x 3 -l 3 -j 1 -u 1 -v 2 -p 1 --pad_w_after 2",
    "group_ends_inside_a_vector": "-n 2 -c 15 -H 6 -W 7 -k 21 -g 3 -p 1 -q 1",
    "dilated_blocks": "-n 2 -c 9 -H 13 -W 23 -k 10 -p 2 -q 1 -l 2 -j 3",
    "five_taps": "-n 3 -c 16 -H 9 -W 11 -k 24 -y 5 -x 5 -p 2 -q 2 --bias_type float32",
    "plain_volume": "-_ 3 -n 2 -c 8 -! 4 -H 6 -W 7 -k 16 -$ 1 -p 1 -q 1",
    "wide_groups": "-n 2 -c 128 -H 6 -W 7 -k 128 -g 2 -p 1 -q 1",
    "small_groups": "-n 3 -c 96 -H 10 -W 12 -k 96 -g 24 -p 1 -q 1 -u 2 -v 2",
    "depthwise": "-n 3 -c 40 -H 14 -W 14 -k 40 -g 40 -p 1 -q 1",
    "depthwise_strided": "-n 2 -c 19 -H 17 -W 23 -k 19 -g 19 -y 5 -x 5 -p 2 -q 2 -u 2 -v 2",
    "depthwise_long_rows": "-n 2 -c 12 -H 5 -W 41 -k 12 -g 12 -y 2 -x 19 -q 9 -v 2",
    "depthwise_dilated": "-n 2 -c 8 -H 12 -W 16 -k 8 -g 8 -p 2 -q 4 -l 2 -j 3 -u 2 -v 3",
    "depthwise_large": "-n 5 -c 3 -H 37 -W 52 -k 3 -g 3 -y 9 -x 21 -p 4 -q 17 -l 2 --bias_type float32",
    "patch_embedding": "-n 2 -c 3 -H 16 -W 40 -k 24 -y 4 -x 4 -u 4 -v 4",
    "depthwise_multiplier": "-n 2 -c 6 -H 9 -W 8 -k 18 -g 6 -p 2 -q 2 -l 2 -j 2",
    "filter_larger_than_image": "-n 2 -c 16 -H 7 -W 7 -k 16 -g 16 -y 13 -x 13 -p 6 -q 6",
    "stem": "-n 2 -c 3 -H 22 -W 24 -k 32 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2",
    "few_filters": "-n 2 -c 32 -H 12 -W 16 -k 3 -p 1 -q 1",
    "transposed": "-n 2 -c 24 -H 5 -W 6 -k 16 -y 4 -x 3 -u 2 -v 2 -p 1 -q 1 -X 1 -m trans",
    "volume": "-_ 3 -n 2 -c 8 -! 5 -H 6 -W 7 -k 16 -$ 1 -p 1 -q 0 -# 2",
    "depthwise_volume": "-_ 3 -n 1 -c 16 -! 6 -H 6 -W 8 -k 16 -g 16 -$ 1 -p 1 -q 1",
    "causal_sequence": "-_ 1 -n 2 -c 16 -W 300 -k 16 -g 16 -x 4 -q 3 --pad_w_after 0",
    "long_sums": "-n 9 -c 8 -H 60 -W 60 -k 8 -p 1 -q 1",
    "many_weights": "-n 5 -c 36 -H 16 -W 16 -k 28 -p 1 -q 1",
    "deep_sums": "-n 1 -c 2048 -H 4 -W 4 -k 8 -p 1 -q 1",
    "epilogue": "-n 2 -c 16 -H 8 -W 10 -k 24 -p 1 -q 1 --alpha 0.5 --beta -2 --bias_type float32 "
    "--scale_type float32 --residual_type float32 --activation silu",
    "depthwise_epilogue": "-n 2 -c 16 -H 8 -W 8 -k 16 -g 16 -p 1 -q 1 --bias_type float32 --activation relu",
    "gaps_and_flips": "-n 2 -c 8 -H 6 -W 8 -k 8 -p 1 -q 1 --in_strides 0,1001,-61,0,10,1,430 "
    "--out_strides 0,1000,1,0,-130,16,653 --fil_strides 0,75,9,0,-3,-1,9",
}
TYPES = {"": "float32", "fp16": "float16", "bfp16": "bfloat16", "int8": "int8", "fp64": "float64"}
# A CPU runs the kernels for GPUs too, so that they are tested where there is none.
STYLES = {
    "cpu": replace(H100, is_cpu=True, vector_width=8, local_bytes=2**18, features=frozenset()),
    "gpu": replace(H100, compute_units=8, features=frozenset()),
    "ampere": replace(A100, compute_units=3),
    "hopper": replace(H100, compute_units=3),
}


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
            layouts = ["", NDHWC if "-_ 3" in flags else "-I NWC -f NWC -O NWC" if "-_ 1" in flags else NHWC]
            variants = [(suffix, layout) for suffix in ("", "", "fp16", "bfp16", *TYPES) for layout in layouts]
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
    choice = Choice(solver, draw.choice(solver.configs(problem, info)), pinned=draw.random() < 0.3)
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
