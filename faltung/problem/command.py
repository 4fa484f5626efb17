"""A problem spelt as a driver command, and the problem that a command's flags describe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from faltung.errors import ArgumentError
from faltung.problem.describe import axis_letters, check_reach, describe, element_type, layout_order, place, result_type
from faltung.problem.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, DType
from faltung.problem.epilogue import ACTIVATIONS, Epilogue
from faltung.problem.problem import FORWARD, Direction, Problem
from faltung.problem.tensor import CHANNEL, Tensor

TYPE_SUFFIXES = {"": FLOAT32, "fp16": FLOAT16, "bfp16": BFLOAT16, "int8": INT8, "fp64": FLOAT64}
_ROLES = ("in", "fil", "out")  # x, w and y

# For depth, height and width, the flags that MIOpen's logs use.
_SIZE, _TAPS = ("--in_d", "-H", "-W"), ("--fil_d", "-y", "-x")
_PADDING, _STRIDE = ("--pad_d", "-p", "-q"), ("--conv_stride_d", "-u", "-v")
_DILATION, _OUTPUT_PADDING = ("--dilation_d", "-l", "-j"), ("--trans_output_pad_d", "-Y", "-X")
_PADDING_AFTER = ("--pad_d_after", "--pad_h_after", "--pad_w_after")


def _default_part(problem: Problem, name: str, dtype: DType | None = None) -> Tensor:
    """The epilogue's tensor as a command gives it, unless flags say more."""
    result = problem.result
    if name == "residual":
        return result.compact(name, dtype or result.dtype)
    usual = FLOAT32 if problem.dtype == INT8 or (name == "scale" and problem.dtype != FLOAT64) else problem.dtype
    return problem.per_channel(name, dtype or usual)


def _strides_flag(role: str, tensor: Tensor) -> list[str]:
    return [f"--{role}_strides", ",".join(map(str, (*tensor.strides, tensor.offset)))]


def layout_name(problem: Problem, tensor: Tensor) -> str | None:
    """The usual layout that x, w or y fills without gaps, if there is one."""
    spatial, axis = axis_letters(problem.rank)[2:], 0 if tensor is problem.w else 1
    for name in (f"NC{spatial}", f"N{spatial}C", f"C{spatial}N"):
        if place(tensor.buffer, tensor.dtype, problem.plain_shape(tensor), name, problem.groups, axis) == tensor:
            return name
    return None


def _layout_flags(problem: Problem) -> list[str]:
    words = []
    for role, tensor in zip(_ROLES, (problem.x, problem.w, problem.y), strict=True):
        name = layout_name(problem, tensor)
        if name != axis_letters(problem.rank):
            words += [f"--{role}_layout", name] if name else _strides_flag(role, tensor)
    return words


def _epilogue_flags(problem: Problem) -> list[str]:
    epilogue, words = problem.epilogue, []
    if problem.result.dtype != result_type(problem.direction, problem.dtype, None):
        words += ["--result_type", problem.result.dtype.name]
    for name, tensor in epilogue.tensors.items():
        words += [f"--{name}_type", tensor.dtype.name]
        if tensor != _default_part(problem, name, tensor.dtype):
            words += _strides_flag(name, tensor)
    words += [
        word for name in ("alpha", "beta") if (v := getattr(epilogue, name)) != 1 for word in (f"--{name}", repr(v))
    ]
    if epilogue.activation != "identity":
        words += ["--activation", epilogue.activation]
    if epilogue.activation_args != ACTIVATIONS[epilogue.activation]:
        words += ["--activation_args", ",".join(map(repr, epilogue.activation_args))]
    return words


def driver_command(problem: Problem) -> str:
    """The arguments of `faltung` that run exactly this problem. They are MIOpen's wherever it has a flag."""

    def per_axis(flags: tuple[str, ...], values: Any) -> list[str]:
        return [str(word) for pair in list(zip(flags, values, strict=True))[3 - problem.rank :] for word in pair]

    suffix = next(suffix for suffix, dtype in TYPE_SUFFIXES.items() if dtype == problem.dtype)
    channels, filters = (problem.groups * tensor.shape[CHANNEL] for tensor in (problem.x, problem.y))
    words = [f"conv{suffix} -n {problem.batch} -c {channels}", *per_axis(_SIZE, problem.x.spatial), f"-k {filters}"]
    words += per_axis(_TAPS, problem.filter_size) + per_axis(_PADDING, problem.padding)
    words += per_axis(_STRIDE, problem.stride) + per_axis(_DILATION, problem.dilation)
    if problem.rank != 2:
        words.append(f"--spatial_dim {problem.rank}")
    if problem.padding_after != problem.padding:
        words += per_axis(_PADDING_AFTER, problem.padding_after)
    if any(problem.output_padding):
        words += per_axis(_OUTPUT_PADDING, problem.output_padding)
    words += _layout_flags(problem)
    words.append(f"-m {'trans' if problem.transposed else 'conv'} -g {problem.groups} -F {problem.direction.value}")
    return " ".join(words + ["-M 0"] * problem.allow_tf32 + _epilogue_flags(problem))


def _with_strides(tensor: Tensor, role: str, flags: Mapping[str, Any]) -> Tensor:
    numbers = flags.get(f"{role}_strides")
    if not numbers:
        return tensor
    if len(numbers) != 7:
        raise ArgumentError(f"--{role}_strides has {len(numbers)} numbers, but needs six strides and an offset.")
    tensor = replace(tensor, strides=tuple(numbers[:6]), offset=numbers[6])
    if tensor.span.start < 0:
        raise ArgumentError(f"--{role}_strides reaches {-tensor.span.start} elements before the start of the buffer.")
    check_reach(tensor)
    return tensor


def _padding(flags: Mapping[str, Any], axes: str) -> list[tuple[int, int]]:
    """MIOpen's pad modes keep the padding even, and apply only where no filter is dilated."""
    sizes, taps, strides, dilations = (
        [flags[f"{name}_{a}"] for a in axes] for name in ("in", "fil", "conv_stride", "dilation")
    )
    before = [flags[f"pad_{axis}"] for axis in axes]
    if (
        flags["pad_mode"] != "default"
        and flags["mode"] == "conv"
        and {1} in (set(dilations), set(taps))
        and all(strides)
    ):
        same = [max(f - (size % s or s), 0) // 2 for size, f, s in zip(sizes, taps, strides, strict=True)]
        before = same if flags["pad_mode"] == "same" else [0] * len(axes)
    after = [flags.get(f"pad_{axis}_after") for axis in axes]
    return [(first, first if last is None else last) for first, last in zip(before, after, strict=True)]


def _with_epilogue(problem: Problem, flags: Mapping[str, Any]) -> Problem:
    parts: dict[str, Any] = {}
    for name in ("scale", "bias", "residual"):
        given = flags.get(f"{name}_type")
        if given or (name == "bias" and flags.get("bias") and problem.direction is FORWARD):
            tensor = _default_part(problem, name, element_type(f"--{name}_type", given) if given else None)
            parts[name] = _with_strides(tensor, name, flags)
    scalars = {
        name: flags[name] for name in ("alpha", "beta", "activation", "activation_args") if flags.get(name) is not None
    }
    return replace(problem, epilogue=Epilogue(**parts, **scalars))


def problem_from_flags(dtype: DType, direction: Direction, flags: Mapping[str, Any]) -> Problem:
    """`flags` holds a value for each long flag of `faltung conv`."""
    rank, groups, transposed = flags["spatial_dim"], max(flags["group_count"], 1), flags["mode"] == "trans"
    axes, channels, filters = "dhw"[3 - rank :], flags["in_channels"], flags["out_channels"]
    if channels % groups or filters % groups:
        raise ArgumentError(f"Invalid group number: -g {groups} must divide both -c {channels} and -k {filters}.")
    layouts = [flags[f"{role}_layout"] for role in _ROLES]
    for i, name in enumerate(layouts):
        if name and name.upper() == "NCHW":  # real 3-D commands carry the 2-D default
            layouts[i] = None
        elif name and name[-1].isdigit():
            raise ArgumentError(f"The vectorised layout {name} is not supported. Use NCHW, NHWC or CHWN.")
        elif name:
            layout_order(name, rank)

    def per_axis(name: str) -> list[int]:
        return [flags[f"{name}_{axis}"] for axis in axes]

    problem = describe(
        direction,
        (flags["batchsize"], channels, *per_axis("in")),
        (*((channels, filters // groups) if transposed else (filters, channels // groups)), *per_axis("fil")),
        dtype,
        stride=per_axis("conv_stride"),
        padding=_padding(flags, axes),
        dilation=per_axis("dilation"),
        groups=groups,
        transposed=transposed,
        output_padding=per_axis("trans_output_pad") if transposed else 0,
        x_layout=layouts[0],
        w_layout=layouts[1],
        y_layout=layouts[2],
        out_dtype=flags.get("result_type"),
        allow_tf32=flags.get("math_type") == 0,
    )
    x, w, y = (_with_strides(t, role, flags) for t, role in zip((problem.x, problem.w, problem.y), _ROLES, strict=True))
    problem = replace(problem, x=x, w=w, y=y)
    if problem.result.overlaps_itself:
        raise ArgumentError(f"The strides of the result, {problem.result.strides}, put two elements in one place.")
    return _with_epilogue(problem, flags)
