"""Other ways to see a problem, in which it fills a CPU's vectors better. Each returns the problem where it does not."""

import math
from dataclasses import replace

from faltung.kernels.macros import round_up
from faltung.plans import DeviceInfo
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, INT8, Problem, Tensor
from faltung.problem.dtypes import INT8_PAIR
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, SPATIAL, WIDTH
from faltung.solvers.lines import lanes_of, term_type
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, as_one_row, is_pointwise, product_of, reversed_filter
from faltung.solvers.workspace import Workspace

_CACHED_BYTES = 2**22  # of an image that is worth packing
_FEW_TERMS = 96  # up to which turning the result costs more than reading a large image in strips
_COPYING = 16  # the cost of copying a pixel that lies apart, beside that of packing a weight


def with_few_filters_as_image(problem: Problem) -> Problem:
    """With stride 1, x and dy can change places in a weight gradient, if the result is flipped and turned."""
    if problem.w.shape[ITEM] >= min(problem.w.shape[CHANNEL], 8) or max(problem.stride) > 1 or problem.epilogue.parts:
        return problem
    return reversed_filter(problem)


def without_stride(problem: Problem) -> Problem:
    """A 1x1 layer with the channels first and stride 2, on a view of the pixels that it meets."""
    x, axes = problem.x, list(zip(SPATIAL, problem.y.spatial, problem.stride, strict=True))
    is_inside = not any(problem.padding) and all((count - 1) * step < x.shape[axis] for axis, count, step in axes)
    skips = math.prod(problem.filter_size) == 1 == x.strides[WIDTH] and problem.stride[2] == 2
    if problem.direction is BACKWARD_DATA or not skips or not is_inside:
        return problem
    for axis, count, step in axes:
        x = x.take(axis, range(0, count * step, step))
    return replace(problem, x=x, stride=(1, 1, 1))


def with_dense_pixels(problem: Problem, device: DeviceInfo, workspace: Workspace) -> Problem:
    """On a copy of such a view, if that is cheaper than packing the weights, which `with_pixels_as_filters` avoids."""
    x, is_cheaper = problem.x, _COPYING * problem.x.size < problem.w.size and not device.keeps_weights
    if (
        problem.direction is not FORWARD
        or math.prod(problem.filter_size) > 1
        or x.strides[WIDTH] != 2
        or not is_cheaper
    ):
        return problem
    return replace(problem, x=workspace.take(x.dtype, x.shape, (ITEM, GROUP, CHANNEL, *SPATIAL)))


def with_pixels_as_filters(problem: Problem, device: DeviceInfo) -> Problem:
    """In a 1x1 layer with the channels first, the weights can be the image, and each image the weights of a group.

    Then nothing needs turning.
    """
    flat = as_one_row(problem, most_axes=3)
    if problem.direction is BACKWARD_WEIGHTS or problem.groups > 1 or not is_pointwise(flat):
        return problem
    image, weights, features = (product_of(flat).tensors[name] for name in (IMAGE, WEIGHTS, FEATURES))
    pixels = image.shape[WIDTH]
    fills_vectors = 3 * round_up(pixels, 2 * lanes_of(problem, device)) <= 4 * pixels
    needs_no_packing = problem.dtype == term_type(problem) and weights.strides[CHANNEL] == 1
    is_brief = needs_no_packing and image.shape[CHANNEL] <= _FEW_TERMS
    pays = fills_vectors and (is_brief or image.nbytes <= _CACHED_BYTES)
    if (image.strides[WIDTH], features.strides[WIDTH]) != (1, 1) or not pays:
        return problem

    def seen(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (tensor.shape, tensor.strides))
        return replace(tensor, shape=(problem.batch, *shape[1:]), strides=strides)

    def as_result(tensor: Tensor) -> Tensor:
        return seen(tensor, (ITEM, 0, WIDTH, 0, 0, CHANNEL))

    x, w = seen(weights, (0, 0, CHANNEL, 0, 0, ITEM)), seen(image, (ITEM, WIDTH, CHANNEL, 0, 0, 0))
    return Problem(FORWARD, x, w, as_result(features), epilogue=flat.epilogue.viewed(as_result))


def with_channels_in_pairs(problem: Problem) -> Problem:
    """One instruction adds the products of two int8 channels."""
    if problem.dtype != INT8 or not all(tensor.is_aligned([CHANNEL], 2) for tensor in problem.operands):
        return problem

    def paired(tensor: Tensor) -> Tensor:
        shape = (*tensor.shape[:CHANNEL], tensor.shape[CHANNEL] // 2, *tensor.spatial)
        strides = tuple(1 if axis == CHANNEL else stride // 2 for axis, stride in enumerate(tensor.strides))
        return Tensor(tensor.buffer, INT8_PAIR, shape, strides, tensor.offset // 2)

    return replace(problem, x=paired(problem.x), w=paired(problem.w)) if problem.direction is FORWARD else problem
