"""im2col + GEMM: the image's patches are written out, a chunk at a time, and multiplied as a plain matrix."""

import functools
import math
from dataclasses import replace

from faltung.kernels.macros import geometry, walking_launch
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, Epilogue, Problem, Tensor
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import CHANNEL, DEPTH, GROUP, HEIGHT, ITEM, SPATIAL, WIDTH
from faltung.solvers.base import Family, Solver
from faltung.solvers.chunks import chunks
from faltung.solvers.cost import launch_ms, traffic_ms
from faltung.solvers.implicit_gemm import GEMM_SPACE, gemm_launches, gemm_ms, gemm_space
from faltung.solvers.requirements import Refusal, at_least
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import add_splits
from faltung.solvers.workspace import Workspace

_TAP_ORDERS = {True: (CHANNEL, WIDTH, HEIGHT, DEPTH), False: (WIDTH, HEIGHT, DEPTH, CHANNEL)}  # by "channels last"


def _has_channels_last(w: Tensor) -> bool:
    return w.is_even(_TAP_ORDERS[True])


def _as_matrix(w: Tensor) -> Tensor:
    taps, step, _ = w.run(_TAP_ORDERS[_has_channels_last(w)])
    return replace(w, shape=(*w.shape[:2], taps, 1, 1, 1), strides=(*w.strides[:2], step, 0, 0, 0))


def _filter_is_a_matrix(problem: Problem, _: DeviceInfo) -> Refusal | None:
    if _as_matrix(problem.w).size == problem.w.size:
        return None
    return Refusal("w", "evenly spaced taps in each filter", f"strides {problem.w.strides}", "it is used as a matrix")


@functools.lru_cache(maxsize=16)
def _products(problem: Problem, device: DeviceInfo) -> tuple[int, Tensor | None, list[tuple[Problem, Problem]]]:
    """The workspace in use, room for the shares of a weight gradient, and the chunks, each with its product."""
    workspace, to_weights = Workspace(device), problem.direction is BACKWARD_WEIGHTS
    dtype = sum_type(problem.dtype) if problem.direction is BACKWARD_DATA else problem.dtype
    taps = math.prod(problem.w.shape[CHANNEL:])
    row_bytes = problem.groups * taps * problem.y.shape[DEPTH] * problem.y.shape[WIDTH] * dtype.itemsize
    pieces = chunks(problem, device, workspace.free_bytes // (2 if to_weights else 1), row_bytes)
    shares = None
    if to_weights and (len(pieces) > 1 or problem.epilogue.parts):
        order = (GROUP, ITEM, *_TAP_ORDERS[_has_channels_last(problem.w)][::-1])
        shares = workspace.take(sum_type(problem.dtype), problem.w.shape, order, copies=len(pieces))
    order = (GROUP, ITEM, *SPATIAL, CHANNEL) if problem.x.channels_last else (GROUP, ITEM, CHANNEL, *SPATIAL)
    products, start = [], workspace.used
    for i, chunk in enumerate(pieces):
        workspace.used = start
        patches = workspace.take(dtype, (chunk.groups, chunk.batch, taps, *chunk.y.spatial), order)
        w = replace(shares, offset=shares.offset + i * shares.size) if shares else chunk.w
        epilogue = Epilogue() if to_weights or problem.direction is BACKWARD_DATA else chunk.epilogue
        products.append((chunk, Problem(chunk.direction, patches, _as_matrix(w), chunk.y, epilogue=epilogue)))
    return workspace.peak, shares, products


def _convert(chunk: Problem, device: DeviceInfo, patches: Tensor) -> Launch:
    to_patches = chunk.direction is not BACKWARD_DATA
    problem = chunk.with_result(patches, Epilogue()) if to_patches else chunk
    return walking_launch(
        "im2col.cl",
        problem,
        device,
        chunk.x if to_patches else patches,
        problem.result.shape,
        problem.result.order,
        lanes=1,
        defines=dict(TO_PATCHES=to_patches, CHANNELS_LAST=_has_channels_last(chunk.w)),
        sizes=geometry(chunk),
    )


class Im2col(Solver):
    """The data gradient multiplies first, and then adds the patches up."""

    name, id, family = "im2col_gemm", 1001, Family.GEMM
    space = GEMM_SPACE
    requires = (_filter_is_a_matrix, at_least("batch", lambda problem: problem.batch, 1))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return gemm_space(problem, device)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        products = _products(problem, device)[2]
        _, product = products[0]
        converting = launch_ms(device) + traffic_ms((48 if device.is_cpu else 12) * product.x.size, device)
        return len(products) * (converting + gemm_ms(product, device, config))

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        workspace, launches = Workspace(device), []
        workspace.used, shares, products = _products(problem, device)
        workspace.peak = workspace.used
        for chunk, product in products:
            converting, multiplying = (
                [_convert(chunk, device, product.x)],
                gemm_launches(product, device, config, workspace),
            )
            launches += multiplying + converting if problem.direction is BACKWARD_DATA else converting + multiplying
        if shares:
            launches.append(add_splits(problem, device, shares, len(products)))
        return workspace.plan(launches)
