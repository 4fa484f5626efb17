"""The reference on the host: NumPy in float64, one matrix product per filter tap."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from faltung.problem import BACKWARD_WEIGHTS, FORWARD, Problem, Tensor
from faltung.problem.dtypes import Array, is_integer
from faltung.problem.tensor import ITEM

_CHUNK_ELEMENTS = 2**22  # of x or y in float64 at a time
_ALL = slice(None)
_erfc = np.frompyfunc(math.erfc, 1, 1)
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "identity": lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "leaky_relu": lambda v, slope: np.where(v < 0, slope * v, v),
    "clipped_relu": lambda v, ceiling: np.minimum(np.maximum(v, 0), ceiling),
    "elu": lambda v, alpha: np.where(v < 0, alpha * np.expm1(v), v),
    "silu": lambda v: v / (1 + np.exp(-v)),
    "gelu": lambda v: v / 2 * _erfc(-v / math.sqrt(2)).astype(np.float64),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "tanh": lambda v, inner, outer: outer * np.tanh(inner * v),
    "hardswish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
    "softplus": lambda v: np.logaddexp(v, 0),
    "abs": np.abs,
    "power": lambda v, shift, factor, exponent: (shift + factor * v) ** exponent,
}

Window = tuple[slice, ...]


def _fine_and_coarse(problem: Problem) -> tuple[Tensor, Tensor]:
    """Position i of the coarse tensor meets position i * stride - padding + tap * dilation of the fine one."""
    return (problem.y, problem.x) if problem.transposed else (problem.x, problem.y)


def _overlaps(problem: Problem) -> Iterator[tuple[tuple[int, ...], Window, Window]]:
    """For each tap that meets anything: the tap, its positions in the fine tensor, and those in the coarse one."""
    fine, coarse = _fine_and_coarse(problem)
    per_axis = []
    for axis, taps in enumerate(problem.filter_size):
        step, meetings = problem.stride[axis], []
        for tap in range(taps):
            shift = tap * problem.dilation[axis] - problem.padding[axis]
            first, last = (
                max(0, -(shift // step)),
                min(coarse.spatial[axis] - 1, (fine.spatial[axis] - 1 - shift) // step),
            )
            if first <= last:
                meetings.append(
                    (tap, slice(first * step + shift, last * step + shift + 1, step), slice(first, last + 1))
                )
        per_axis.append(meetings)
    for meeting in itertools.product(*per_axis):
        tap_index, in_fine, in_coarse = zip(*meeting, strict=True)
        yield tap_index, (_ALL, _ALL, *in_fine), (_ALL, _ALL, *in_coarse)


def _channels_last(images: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(images, 2, -1), np.float64)


def _rows(images: Array) -> Array:
    return images.reshape(images.shape[0], -1, images.shape[-1])


def _times(images: Array, matrices: Array) -> Array:
    """Each pixel's channels times its group's matrix. With one channel, that is no job for a matrix product."""
    rows = _rows(images)
    product = rows * matrices if matrices.shape[1] == 1 else rows @ matrices
    return np.reshape(product, (*images.shape[:-1], -1))


def _sums(problem: Problem, storage: Mapping[str, Array]) -> Array:
    fine, coarse = _fine_and_coarse(problem)
    sums = np.zeros(problem.result.shape)
    images_at_once = max(1, _CHUNK_ELEMENTS * problem.batch // max(fine.size, coarse.size, 1))
    if problem.direction is not BACKWARD_WEIGHTS:
        filters = np.ascontiguousarray(
            np.moveaxis(problem.w.view(storage[problem.w.buffer]), (3, 4, 5), (0, 1, 2)), "f8"
        )
    for start in range(0, problem.batch, images_at_once):
        batch = (_ALL, slice(start, start + images_at_once))
        if problem.direction is BACKWARD_WEIGHTS:
            fine_images, coarse_images = (_channels_last(t.view(storage[t.buffer])[batch]) for t in (fine, coarse))
            for tap, in_fine, in_coarse in _overlaps(problem):
                sums[:, :, :, tap[0], tap[1], tap[2]] += _rows(coarse_images[in_coarse]).swapaxes(1, 2) @ _rows(
                    fine_images[in_fine]
                )
            continue
        source = _channels_last(problem.operands[0].view(storage[problem.operands[0].buffer])[batch])
        target = np.zeros(np.moveaxis(sums[batch], 2, -1).shape)
        for tap, in_fine, in_coarse in _overlaps(problem):
            if (problem.direction is FORWARD) != problem.transposed:
                target[in_coarse] += _times(source[in_fine], filters[tap].swapaxes(1, 2))
            else:
                target[in_fine] += _times(source[in_coarse], filters[tap])
        sums[batch] = np.moveaxis(target, -1, 2)
    return sums


def _finish(problem: Problem, sums: Array, read: Callable[[Tensor], Array]) -> Array:
    epilogue = problem.epilogue
    if epilogue.alpha != 1:
        sums *= epilogue.alpha
    if epilogue.scale:
        sums *= read(epilogue.scale).astype(np.float64)
    if epilogue.bias:
        sums += read(epilogue.bias).astype(np.float64)
    if epilogue.residual:
        sums += epilogue.beta * read(epilogue.residual).astype(np.float64)
    values = _ACTIVATIONS[epilogue.activation](sums, *epilogue.activation_args)
    if is_integer(problem.result.dtype):
        limits = np.iinfo(problem.result.dtype)
        return np.clip(np.rint(np.nan_to_num(values)), limits.min, limits.max)  # type: ignore[no-any-return]
    return values


def convolve(problem: Problem, storage: Mapping[str, Array]) -> Array:
    """The result's six axes in float64, from the flat contents of each buffer. Only integer results are rounded."""
    with np.errstate(all="ignore"):
        return _finish(problem, _sums(problem, storage), lambda tensor: tensor.view(storage[tensor.buffer]))


def convolve_at(problem: Problem, storage: Mapping[str, Array], indices: Array) -> Array:
    """Single elements of `convolve`, one for each row of six indices, at the cost of their own sums alone."""
    fine, coarse = _fine_and_coarse(problem)
    views = {tensor: tensor.view(storage[tensor.buffer]) for tensor in problem.operands}
    sums = np.zeros(len(indices))
    if problem.direction is BACKWARD_WEIGHTS:
        windows = {tap: (in_fine[1:], in_coarse[1:]) for tap, in_fine, in_coarse in _overlaps(problem)}
        for i, (g, k, c, *tap) in enumerate(indices.tolist()):
            if tuple(tap) in windows:
                in_fine, in_coarse = windows[tuple(tap)]
                left, right = views[coarse][g, :, k][in_coarse], views[fine][g, :, c][in_fine]
                sums[i] = np.sum(left.astype(np.float64) * right.astype(np.float64))
    else:
        source, to_coarse = problem.operands[0], (problem.direction is FORWARD) != problem.transposed
        filters = views[problem.w] if to_coarse else views[problem.w].swapaxes(ITEM, 2)
        taps = np.indices(problem.filter_size).reshape(3, -1).T
        shifts, steps = taps * problem.dilation - problem.padding, np.array(problem.stride)
        for i, (g, n, k, *position) in enumerate(indices.tolist()):
            partners, rest = (position * steps + shifts, 0) if to_coarse else np.divmod(position - shifts, steps)
            met = np.all((partners >= 0) & (partners < source.spatial) & (rest == 0), axis=1)
            left, right = views[source][g, n][:, *partners[met].T], filters[g, k][:, *taps[met].T]
            sums[i] = np.sum(left.astype(np.float64) * right.astype(np.float64))
    with np.errstate(all="ignore"):
        return _finish(problem, sums, lambda tensor: tensor.view(storage[tensor.buffer])[*indices.T])
