"""The macros and buffers through which a problem reaches the kernels' shared headers."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from faltung.kernels import read
from faltung.plans import DeviceInfo, Launch, TensorMaps
from faltung.problem import FLOAT64, INT8, DType, Problem, Tensor
from faltung.problem.dtypes import is_integer, sum_type

# Tiles overhang their tensors, and kernels form the positions of elements that they then leave unread.
_INDEX_HEADROOM = 2
_GPU_WALKERS, _CPU_WALKERS = 256, 16  # in a work-group


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_size(extent: int, most: int, multiple: int = 1) -> int:
    """The size that cuts the extent into the fewest pieces of at most `most`, evenly, and rounded up to a multiple."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def _needs_wide_indices(problem: Problem, tensors: Sequence[Tensor], reach: int) -> bool:
    plain = problem.canonical
    overhangs = [
        abs(before) + size * stride + taps * dilation
        for before, size, stride, taps, dilation in zip(
            plain.padding, plain.y.spatial, plain.stride, plain.filter_size, plain.dilation, strict=True
        )
    ]
    padded = (
        image.span.stop + sum(map(math.prod, zip(overhangs, map(abs, image.strides[3:]), strict=True)))
        for image in (plain.x, plain.y)
    )
    extents = itertools.chain.from_iterable((tensor.span.stop, tensor.size) for tensor in tensors)
    return max(*padded, reach, *extents) * _INDEX_HEADROOM >= 2**31


def _real_type(problem: Problem, device: DeviceInfo) -> str:
    """Integer results round correctly only if the epilogue holds every int32 exactly."""
    exact = is_integer(problem.result.dtype) and device.has_float64
    return "double" if exact or problem.dtype == FLOAT64 else "float"


def launch(
    file: str,
    kernel: str,
    problem: Problem,
    device: DeviceInfo,
    reads: Mapping[str, Tensor],
    *,
    groups: int,
    group_size: int,
    defines: Mapping[str, int | str] | None = None,
    sizes: Mapping[str, int] | None = None,
    maps: TensorMaps | None = None,
    reach: int = 0,
    compiled_in: Collection[str] = (),
    **options: Any,
) -> Launch:
    """The launch of a kernel that takes `reads`, any tensor maps, and EPILOGUE_PARAMETERS to write the result.

    A tensor read as X gets the macros X_TYPE, X_OFFSET and X_STRIDE_0 to X_STRIDE_5, one per axis.
    `file` names a source of this folder, or is OpenCL C itself. `reach` is the largest index that the kernel forms
    beyond the positions in these tensors. `compiled_in` names sizes that a layer keeps at every batch and image size.
    """
    epilogue = problem.epilogue
    fused = {name.upper(): tensor for name, tensor in epilogue.tensors.items()}
    tensors = {**reads, "OUT": problem.result, **fused}
    wide = device.wide_indices or _needs_wide_indices(problem, [*tensors.values()], max(reach, groups * group_size))
    real, has_ptx = _real_type(problem, device), "ptx" in device.features
    all_defines: dict[str, int | str] = {
        "INDEX": "long" if wide else "int",
        "REAL": real,
        "SUM_TYPE": sum_type(problem.dtype).name,
        "HAS_PTX": has_ptx,
        "FAST_SIGMOID": has_ptx and problem.result.dtype.itemsize == 2 and real == "float",
        "ROUNDS_BY_ADDING": problem.result.dtype == INT8 and real == "double",
        "HAS_EPILOGUE": bool(epilogue.parts),
        "ACTIVATION": f"activation_{epilogue.activation}",
    }
    all_sizes: dict[str, int | float] = {f"ARGUMENT_{i}": float(v) for i, v in enumerate(epilogue.activation_args)}
    if epilogue.alpha != 1:
        all_sizes["ALPHA"] = float(epilogue.alpha)
    if epilogue.residual:
        all_sizes["BETA"] = float(epilogue.beta)
    for name, tensor in tensors.items():
        all_defines[f"{name}_TYPE"] = tensor.dtype.name
        all_sizes[f"{name}_OFFSET"] = tensor.offset
        all_sizes |= {f"{name}_STRIDE_{axis}": stride for axis, stride in enumerate(tensor.strides)}
    for name, tensor in fused.items():
        walked = problem.result.order[::-1]
        all_defines[f"{name}_VECTOR"] = next((lanes for lanes in (8, 4, 2) if tensor.is_aligned(walked, lanes)), 1)
    all_sizes |= sizes or {}
    all_defines |= {name: f"((index_t){all_sizes.pop(name)})" for name in compiled_in if name in all_sizes}
    written = (problem.result, epilogue.scale, epilogue.bias, epilogue.residual)
    return Launch(
        kernel,
        file if "\n" in file else read(file),
        (
            *(t.buffer for t in reads.values()),
            *([maps, maps] if maps else []),
            *(t.buffer if t else None for t in written),
        ),
        groups,
        group_size,
        {**all_defines, **(defines or {})},
        all_sizes,
        **options,
    )


def walking_launch(
    file: str,
    problem: Problem,
    device: DeviceInfo,
    source: Tensor,
    shape: Sequence[int],
    order: Sequence[int],
    *,
    lanes: int,
    sharers: int = 1,
    group_size: int = 0,
    defines: Mapping[str, int | str],
    sizes: Mapping[str, int],
    **options: Any,
) -> Launch:
    """The launch of the kernel named as its file, which reads SOURCE and uses walk.h to walk `shape` in `order`.

    `sharers` work-items take each run of `lanes` elements.
    """
    extents = [shape[axis] for axis in order]
    runs = math.prod(extents[:-1]) * ceil_div(extents[-1], lanes)
    group_size = group_size or (_CPU_WALKERS if device.is_cpu else min(_GPU_WALKERS, device.max_group_size))
    return launch(
        file,
        file.removesuffix(".cl"),
        problem,
        device,
        {"SOURCE": source},
        groups=ceil_div(runs * sharers, group_size),
        group_size=group_size,
        defines={
            **{f"AXIS_{i}": axis for i, axis in enumerate(order)},
            "OUT_LANES": lanes,
            "SHARERS": sharers,
            **defines,
        },
        sizes={**{f"EXTENT_{i}": extent for i, extent in enumerate(extents)}, **sizes},
        **options,
    )


def register_limit(device: DeviceInfo, work_items: int) -> dict[str, int | str]:
    """The define that leaves registers for this many work-items in each compute unit, where a compiler takes it."""
    return {"MAX_REGISTERS": min(2**16 // round_up(work_items, 128) // 8 * 8, 255)} if "ptx" in device.features else {}


def wgmma_operands(columns: int, dtype: DType, a_in_registers: bool = False) -> dict[str, int | str]:
    """For hopper.h: the operand lists of a wgmma with this many columns, which the preprocessor cannot write."""
    count, constraint = columns // 2, "r" if is_integer(dtype) else "f"
    last = count + (4 if a_in_registers else 1)
    sums, a = (", ".join(f"%{i}" for i in numbers) for numbers in (range(count), range(count, last)))
    return {
        "WGMMA_COLUMNS": columns,
        "WGMMA_REGISTERS": f'"{{{sums}}}, {f"{{{a}}}" if a_in_registers else a}, %{last}"',
        "WGMMA_SUMS(sums)": ", ".join(f'"+{constraint}"((sums)[{i}])' for i in range(count)),
    }


def geometry(problem: Problem) -> dict[str, int]:
    """The sizes of a convolution that is not transposed, per group: G N C K, D H W, T R S, O P Q and their steps."""
    sizes = dict(
        zip(
            "GNCDHWKTRSOPQ",
            (*problem.x.shape, problem.w.shape[1], *problem.filter_size, *problem.y.spatial),
            strict=True,
        )
    )
    for name, values in ("STEP", problem.stride), ("PAD", problem.padding), ("DILATION", problem.dilation):
        sizes |= {f"{name}_{axis}": value for axis, value in zip("DHW", values, strict=True)}
    return sizes
