"""What solvers promise without a device."""

from dataclasses import replace

import pytest
from nvidia_gpus import H100
from support import NHWC, problem, problems

from faltung import ArgumentError, SettingError, finder, solvers
from faltung.problem.command import driver_command
from faltung.solvers import Choice, Refusal, Space, solver_named
from faltung.solvers.packing import packing_for

LAYER = "convfp16 -n 8 -c 64 -H 28 -W 28 -k 64 -p 1 -q 1"


def test_ids_keep_their_meaning():
    names = {solver.id: solver.name for solver in solvers.all_solvers()}
    assert (
        names.items()
        >= {
            85: "ConvDirectNaiveConvFwd",
            86: "ConvDirectNaiveConvBwd",
            87: "ConvDirectNaiveConvWrw",
            1001: "im2col_gemm",
            1002: "winograd_2x2",
            1003: "winograd_4x4",
            1004: "implicit_gemm",
            1005: "implicit_gemm_wgmma",
        }.items()
    )


def test_a_refusal_is_a_value_with_its_reason():
    assert solver_named("winograd_2x2").refusals(problem(f"{LAYER} -u 2 -v 2"), H100) == [
        Refusal("stride", needs=(1, 1, 1), got=(1, 2, 2), why="a tile's outputs must be adjacent")
    ]


def test_a_space_names_its_constraints():
    space = Space(a=(1, 2, 4), b=(2, 4)).where("a divides b", lambda config: config.b % config.a == 0)
    assert (len(space), space.constraints) == (5, ("a divides b",))


@pytest.mark.parametrize("each", problems("conv -n 1 -c 128 -H 1 -W 20000 -k 128 -y 1 -x 7 -q 3"), ids=driver_command)
def test_the_portable_solver_needs_no_workspace(each):
    ranking = finder.immediate(each, H100.limited(0))
    assert (ranking.best.solver.name, ranking.best.workspace_bytes) == ("implicit_gemm", 0)
    assert "workspace limit" in ranking.reasons()["im2col_gemm"]


def test_im2col_works_in_chunks_under_a_small_limit():
    layer, solver, device = (
        problem("conv -n 8 -c 16 -H 32 -W 32 -k 16 -p 1 -q 1"),
        solver_named(1001),
        H100.limited(2**20),
    )
    plan = Choice(solver, solver.configs(layer, device)[0]).plan(layer, device)
    assert 0 < plan.workspace_bytes <= 2**20
    assert len(plan.launches) >= 16


def test_offsets_past_32_bits_get_wide_indices():
    def index_types(command):
        layer = problem(command)
        return {
            launch.defines["INDEX"] for launch in finder.immediate(layer, H100).best.choice.plan(layer, H100).launches
        }

    assert index_types(LAYER) == {"int"}
    assert "long" in index_types("conv -n 1 -c 2 -H 32800 -W 32800 -k 2 -g 2 -p 1 -q 1 -F 1")


@pytest.mark.parametrize(
    ("variables", "left"),
    [
        ({"MIOPEN_DEBUG_CONV_GEMM": "0", "MIOPEN_DEBUG_CONV_DIRECT": "off"}, {"winograd", "implicit_gemm"}),
        ({"MIOPEN_DEBUG_CONV_WINOGRAD": "no", "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM": "Disabled"}, {"gemm", "direct"}),
        ({"MIOPEN_DEBUG_FIND_ONLY_SOLVER": "85;winograd_2x2"}, {"direct", "winograd"}),
        ({"FALTUNG_DISABLE_SOLVERS": "1002, 1003,1010 1011;1012,im2col_gemm"}, {"direct", "implicit_gemm"}),
    ],
)
def test_switches_remove_solvers(variables, left, set_variables):
    set_variables(**variables)
    ranking = finder.immediate(problem(LAYER), H100)
    assert {solution.solver.family.name.lower() for solution in ranking.solutions} == left
    assert any(name in reason for name in variables for reason in ranking.reasons().values())


@pytest.mark.parametrize(("depth", "is_refused"), [(16, False), (17, True)])
def test_winograd_refuses_sums_that_deep_filters_make_too_long(depth, is_refused):
    layer = problem(f"conv -_ 3 -n 1 -c 1024 -! 20 --fil_d {depth} -H 8 -W 8 -k 8 -F 1")
    assert bool(solver_named("winograd_4x4").refusals(layer, H100)) == is_refused


def test_an_unknown_solver_is_named(set_variables):
    with pytest.raises(ArgumentError, match="Did you mean winograd_2x2"):
        solver_named("winograd2x2")
    set_variables(FALTUNG_DISABLE_SOLVERS="nonesuch")
    with pytest.raises(SettingError, match=r"FALTUNG_DISABLE_SOLVERS.*nonesuch"):
        finder.immediate(problem(LAYER), H100)


def test_hopper_gets_wgmma_unless_portable():
    layer = problem(f"{LAYER} {NHWC}")
    assert finder.immediate(layer, H100).best.solver.name == "implicit_gemm_wgmma"
    assert "implicit_gemm_wgmma" in finder.immediate(layer, replace(H100, features=frozenset())).refusals


def test_a_shifted_pointwise_layer_is_not_read_as_plain_rows():
    def pixel_block(flags):
        return packing_for(
            problem(f"convfp16 -n 2 -c 64 -H 8 -W 16 -k 64 -y 1 -x 1 -m trans {flags}").canonical, H100
        ).product.pixel_block

    assert pixel_block("") == 64
    assert pixel_block("-j 2 -X 1 -q 1 --pad_w_after 0") == 1  # as large as its input, but one column over
