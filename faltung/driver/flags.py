"""The flags of the operations: MIOpenDriver's, and ours for what it cannot say."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from faltung.problem import ACTIVATIONS, DTYPES

Flag = tuple[str, str, Any, Any, str]  # long name, short letters, type, default, help


class _Numbers(click.ParamType):  # type: ignore[type-arg]
    name = "list"

    def __init__(self, kind: Callable[[str], float]) -> None:
        self._kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            return tuple(map(self._kind, value.split(",")))
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers with commas between them.", param, ctx)


_COUNT, _SWITCH = click.IntRange(0), click.IntRange(0, 1)
_FILE = click.Path(dir_okay=False, path_type=Path)
_TYPE = click.Choice([dtype.name for dtype in DTYPES])
_AXES = ("depth", "height", "width")


def _per_axis(name: str, letters: tuple[str, str, str], default: int | None, meaning: str) -> list[Flag]:
    return [
        (name.format(axis[0]), letter, int, default, f"{meaning}: {axis}.")
        for axis, letter in zip(_AXES, letters, strict=True)
    ]


def _with_defaults(flags: list[Flag], **defaults: int) -> list[Flag]:
    return [(name, letters, kind, defaults.get(name, default), text) for name, letters, kind, default, text in flags]


_SHAPE: list[Flag] = [
    ("spatial_dim", "_", click.IntRange(1, 3), 2, "The number of spatial axes. Flags of the other axes are ignored."),
    ("batchsize", "n", int, 100, "N."),
    ("in_channels", "c", int, 3, "C, over all groups."),
    ("out_channels", "k", int, 32, "K, over all groups."),
    ("group_count", "g", int, 1, "The number of groups."),
    *_per_axis("in_{}", ("!", "H", "W"), 32, "Input size"),
    *_per_axis("fil_{}", ("@", "y", "x"), 3, "Filter size"),
    *_per_axis("pad_{}", ("$", "p", "q"), 0, "Padding"),
    *_per_axis("conv_stride_{}", ("#", "u", "v"), 1, "Stride"),
    *_per_axis("dilation_{}", ("^", "l", "j"), 1, "Dilation"),
    ("pad_mode", "z", click.Choice(["default", "same", "valid"], False), "default", "Replaces the padding flags."),
    ("in_layout", "I", str, None, "NCHW, NHWC or CHWN; in 3-D, NCDHW or NDHWC."),
    ("fil_layout", "f", str, None, "The same names: NHWC means KYXC."),
    ("out_layout", "O", str, None, "The same names."),
    ("pad_val", "r", int, 0, "No effect."),
]
_RUN: list[Flag] = [
    ("verify", "V", _SWITCH, 1, "Check the result against the references."),
    ("time", "t", _COUNT, 0, "Print the solver, the kernel time and statistics."),
    ("iter", "i", click.IntRange(1, 10**6), 10, "The number of timed runs."),
    ("wall", "w", click.IntRange(0, 2), 0, "Print wall-clock times too; 2 warms the library up first. Needs -t."),
    ("search", "s", _SWITCH, 0, "Tune while finding."),
    ("solution", "S", str, "-1", "Negative: find. 0: choose without measuring. Else a solver's id or name."),
]
_CONV: list[Flag] = [
    ("mode", "m", click.Choice(["conv", "trans"]), "conv", "trans is a transposed convolution."),
    *_per_axis("trans_output_pad_{}", ("%", "Y", "X"), 0, "Extra output of a transposed convolution"),
    ("forw", "F", click.IntRange(0, 7), 0, "The sum of 1 forward, 2 data gradient, 4 weight gradient. 0 is all."),
    ("bias", "b", _COUNT, 0, "Add a bias in the forward pass, and compute its gradient with the others."),
    ("math_type", "M", _SWITCH, 1, "0 allows TF32."),
    ("in_data", "d", _FILE, None, "A file with the raw elements of x, in memory order."),
    ("weights", "e", _FILE, None, "The same for w."),
    ("dout_data", "D", _FILE, None, "The same for dy."),
    ("in_bias", "a", _FILE, None, "The same for the bias."),
    ("dump_output", "o", _COUNT, 0, "Write inputs and results to dump_*.bin in the working directory."),
    ("verification_cache", "C", click.Path(file_okay=False, path_type=Path), None, "A folder for CPU references."),
    ("gpualloc", "G", _SWITCH, 0, "No effect. Needs -V 0."),
    ("printconv", "P", int, 1, "No effect."),
    ("init_output_nan", "N", _SWITCH, 0, "No effect: outputs always start as NaN."),
    ("gpubuffer_check", "~", click.IntRange(0, 2), 0, "Surround each buffer with guard bytes, and check them."),
    ("tuning_policy", "&", click.IntRange(0, 5), 0, "A value of FIND_ENFORCE, for this run."),
    ("use_hip_graph", "J", _SWITCH, 0, "No effect: timed runs are always queued back to back."),
    ("tensor_vect", "Z", int, 0, "Only 0: vectorised layouts are not supported."),
    ("vector_length", "L", int, 1, "Only 1."),
    ("in_cast_type", "U", str, "-1", "Only -1: cast types are not supported."),
    ("wei_cast_type", "R", str, "-1", "Only -1."),
    ("out_cast_type", "T", str, "-1", "Only -1."),
    # Ours.
    *_per_axis("pad_{}_after", ("", "", ""), None, "Padding at the end, where it differs"),
    ("result_type", "", _TYPE, None, "The type of the result."),
    ("alpha", "", float, None, "The factor of the sum."),
    ("beta", "", float, None, "The factor of the residual."),
    ("scale_type", "", _TYPE, None, "Multiply by a per-channel scale of this type."),
    ("bias_type", "", _TYPE, None, "Add a bias of this type, in any direction."),
    ("residual_type", "", _TYPE, None, "Add a residual of this type."),
    ("activation", "", click.Choice(list(ACTIVATIONS)), None, "Applied last."),
    ("activation_args", "", _Numbers(float), None, "Its parameters."),
    *(
        (f"{role}_strides", "", _Numbers(int), None, "In elements: group, item, channel, depth, height, width, offset.")
        for role in ("in", "fil", "out", "scale", "bias", "residual")
    ),
]
_FUSION: list[Flag] = [
    (
        "fusion_mode",
        "FJ",
        click.IntRange(0, 6),
        0,
        "4 bias and activation, 5 activation, 6 bias. Others need batch norm.",
    ),
    ("activMode", "m", click.IntRange(0, 9), 3, "MIOpen's number of the activation."),
    ("alpha", "A", float, 1.0, "The activation's first parameter."),
    ("beta", "B", float, 0.0, "Its second."),
    ("gamma", "G", float, 1.0, "Its third."),
    ("bnMode", "M", int, 0, "No effect."),
    ("dot_graph", "D", str, None, "Not supported."),
]
_GEMM: list[Flag] = [
    ("a_h", "m", int, 256, "The rows of A and C."),
    ("a_w", "k", int, 256, "The columns of A."),
    ("b_w", "n", int, 256, "The columns of B and C."),
    ("transA", "u", _SWITCH, 0, "A is stored transposed."),
    ("transB", "v", _SWITCH, 0, "B is stored transposed."),
    ("isColMajor", "C", _SWITCH, 0, "All matrices are column-major."),
    ("batch_count", "b", int, 1, "The number of products."),
    ("alpha", "A", float, 1.0, "The factor of the product."),
    ("beta", "B", float, 0.0, "The factor of the C that is added."),
    ("forw", "F", _SWITCH, 1, "No effect."),
]
FLAGS = {
    "conv": _SHAPE + _RUN + _CONV,
    "CBAInfer": _with_defaults(_SHAPE + _RUN, batchsize=32, iter=1, in_d=1) + _FUSION,
    "gemm": _GEMM + _RUN,
}


@functools.cache
def options(operation: str) -> list[click.Parameter]:
    return [
        click.Option(
            [*(f"-{letter}" for letter in letters), f"--{name}", name],
            type=kind,
            default=default,
            show_default=default is not None,
            help=text,
            metavar="N" if isinstance(kind, click.IntRange) or kind is int else None,
        )
        for name, letters, kind, default, text in FLAGS[operation]
    ]
