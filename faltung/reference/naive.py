"""The plan of the naive kernel, which is the reference on the device."""

import math

from faltung.kernels.macros import ceil_div, launch
from faltung.plans import DeviceInfo, Plan
from faltung.problem import BACKWARD_WEIGHTS, FORWARD, INT8, Problem
from faltung.problem.tensor import CHANNEL

_GPU_GROUP_SIZE = 128


def naive_plan(problem: Problem, device: DeviceInfo) -> Plan:
    """Takes any problem, transposed or not."""
    fine, coarse = (problem.y, problem.x) if problem.transposed else (problem.x, problem.y)
    to_filter = problem.direction is BACKWARD_WEIGHTS
    to_coarse = to_filter or (problem.direction is FORWARD) != problem.transposed
    depthwise = min(fine.shape[CHANNEL], coarse.shape[CHANNEL]) == 1
    block = 1 if depthwise and max(fine.shape[CHANNEL], coarse.shape[CHANNEL]) < 4 else 4
    group_size = 1 if device.is_cpu else min(_GPU_GROUP_SIZE, device.max_group_size)

    sizes = {"GROUPS": problem.groups, "BATCH": problem.batch}
    sizes |= {"FINE_CHANNELS": fine.shape[CHANNEL], "COARSE_CHANNELS": coarse.shape[CHANNEL]}
    per_axis = dict(FINE=fine.spatial, COARSE=coarse.spatial, TAPS=problem.filter_size)
    per_axis |= dict(STEP=problem.stride, PAD=problem.padding, DILATION=problem.dilation)
    sizes |= {f"{name}_{axis}": values[i] for name, values in per_axis.items() for i, axis in enumerate("DHW")}

    groups, items, channels, *positions = problem.result.shape
    blocks = groups * ceil_div(items, block) * ceil_div(channels, block) * math.prod(positions)
    summed_in = "int32" if problem.dtype == INT8 else "float64" if device.has_float64 else "float32"
    a, b = (coarse, fine) if to_filter else problem.operands
    kernel = launch(
        "naive.cl",
        "naive_filter" if to_filter else "naive_images",
        problem,
        device,
        {"A": a, "B": b},
        groups=blocks if to_filter else ceil_div(blocks, group_size),
        group_size=group_size,
        defines=dict(
            BLOCK=block,
            SUM_TYPE=summed_in,
            COMPENSATED=summed_in == "float32",
            RESULT_IS_COARSE=to_coarse,
            RESULT_IS_FILTER=to_filter,
        ),
        sizes=sizes,
    )
    return Plan((kernel,))
