"""From the words of an operation's command to its problems."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import click

from faltung import solvers
from faltung.driver import BASES, flags, unknown_base
from faltung.errors import ArgumentError
from faltung.problem import FORWARD, INT8, Direction, DType, Epilogue, Problem
from faltung.problem.bias import bias_gradient
from faltung.problem.command import TYPE_SUFFIXES, problem_from_flags
from faltung.problem.matmul import describe_matmul

Flags = Mapping[str, Any]

# By MIOpen's number: our name, and the flags that are its parameters.
_ACTIVATIONS = (
    ("identity", ()),
    ("sigmoid", ()),
    ("tanh", ("alpha", "beta")),
    ("relu", ()),
    ("softplus", ()),
    ("abs", ()),
    ("power", ("alpha", "beta", "gamma")),
    ("clipped_relu", ("alpha",)),
    ("leaky_relu", ("alpha",)),
    ("elu", ("alpha",)),
)
_UNSUPPORTED = {
    "tensor_vect": (0, "Vectorised layouts"),
    "vector_length": (1, "Vectorised layouts"),
    "in_cast_type": ("-1", "Cast types"),
    "wei_cast_type": ("-1", "Cast types"),
    "out_cast_type": ("-1", "Cast types"),
    "dot_graph": (None, "Fusion graphs"),
}


@dataclass(frozen=True)
class Command:
    """`problems` is by stage: "fwd", "bwd", "wrw", and "bias" for the gradient of the bias."""

    operation: str
    flags: Flags
    problems: dict[str, Problem]

    @property
    def is_immediate(self) -> bool:
        return not self.flags["solution"].startswith("-")

    @property
    def solver(self) -> solvers.Solver | None:
        name = self.flags["solution"]
        return solvers.solver_named(name) if self.is_immediate and name != "0" else None


def _convolutions(dtype: DType, values: Flags) -> dict[str, Problem]:
    if values["gpualloc"] and values["verify"]:
        raise ArgumentError("--gpualloc 1 needs -V 0.")
    wanted = values["forw"] or (FORWARD.value if dtype == INT8 else 7)
    problems = {str(d): problem_from_flags(dtype, d, values) for d in Direction if d.value & wanted}
    backward = problems.get("wrw") or problems.get("bwd")
    if values["bias"] and backward:
        problems["bias"] = bias_gradient(backward.y, backward.rank, dtype)
    return problems


def _fusion(dtype: DType, values: Flags) -> dict[str, Problem]:
    mode = values["fusion_mode"]
    if mode < 4:
        raise ArgumentError(f"Fusion mode {mode} has batch normalisation, which is not supported. Use -F 4, 5 or 6.")
    name, parameters = _ACTIVATIONS[0 if mode == 6 else values["activMode"]]
    fused = dict(activation=name, activation_args=tuple(values[flag] for flag in parameters), bias=mode != 5)
    return {"fwd": problem_from_flags(dtype, FORWARD, {**values, "mode": "conv", "alpha": 1.0, "beta": 1.0, **fused})}


def _gemm(dtype: DType, values: Flags) -> dict[str, Problem]:
    m, k, n = values["a_h"], values["a_w"], values["b_w"]

    def strides(rows: int, columns: int, transposed: int) -> tuple[int, int, int]:
        return (rows * columns, 1, rows) if transposed != values["isColMajor"] else (rows * columns, columns, 1)

    layouts = dict(
        a_strides=strides(m, k, values["transA"]), b_strides=strides(k, n, values["transB"]), c_strides=strides(m, n, 0)
    )
    problem = describe_matmul(values["batch_count"], m, k, n, dtype, **layouts)  # type: ignore[arg-type]
    residual = replace(problem.y, buffer="residual")
    return {"fwd": replace(problem, epilogue=Epilogue(values["alpha"], residual=residual, beta=values["beta"]))}


def from_flags(base: str, values: Flags) -> Command:
    operation, suffix = BASES[base]
    for name, (only, what) in _UNSUPPORTED.items():
        if values.get(name, only) != only:
            raise ArgumentError(f"{what} (--{name} {values[name]}) are not supported.")
    build = {"conv": _convolutions, "CBAInfer": _fusion, "gemm": _gemm}[operation]
    return Command(operation, values, build(TYPE_SUFFIXES[suffix], values))


@functools.cache
def _parser(operation: str) -> click.Command:
    return click.Command(operation, params=flags.options(operation), add_help_option=False)


def parse(words: Sequence[str], **overrides: Any) -> Command:
    """`words` start with the operation, such as "convfp16". The overrides are by long flag."""
    if not words or words[0] not in BASES:
        raise ArgumentError(unknown_base(words[0] if words else "", list(BASES)))
    try:
        values = _parser(BASES[words[0]][0]).make_context(words[0], list(words[1:])).params
    except click.UsageError as error:
        raise ArgumentError(error.format_message()) from None
    except ValueError as error:
        raise ArgumentError(f"The command names a file that cannot exist: {error}.") from None
    return from_flags(words[0], values | overrides)
