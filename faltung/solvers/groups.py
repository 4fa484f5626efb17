"""Treating several small groups as one, whose weights are block-diagonal, to fill the tiles of tensor cores."""

from dataclasses import replace

from faltung.plans import WORKSPACE
from faltung.problem import BACKWARD_WEIGHTS, Epilogue, Problem, Tensor
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, SPATIAL, dense_strides


def can_merge_groups(problem: Problem) -> bool:
    """Whether each group's channels go on from the last one's."""
    fused = () if problem.direction is BACKWARD_WEIGHTS else problem.epilogue.tensors.values()
    return all(tensor.is_even((CHANNEL, GROUP)) for tensor in (problem.x, problem.y, *fused))


def _merge(tensor: Tensor, count: int) -> Tensor:
    step = tensor.run((CHANNEL, GROUP))[1]
    shape = (tensor.shape[GROUP] // count, tensor.shape[ITEM], tensor.shape[CHANNEL] * count, *tensor.spatial)
    return replace(
        tensor, shape=shape, strides=(step * shape[CHANNEL], tensor.strides[ITEM], step, *tensor.strides[3:])
    )


def with_merged_groups(problem: Problem, count: int) -> Problem:
    """Its w stands in for a tensor in the workspace. Its groups lie a little apart, so that the blocks lie evenly."""
    if count == 1:
        return problem
    groups, filters, channels, *taps = problem.w.shape
    shape = (groups // count, count * filters, count * channels, *taps)
    strides = dense_strides(shape, (GROUP, ITEM, *SPATIAL, CHANNEL))
    w = Tensor(WORKSPACE, problem.w.dtype, shape, (strides[GROUP] + count * channels, *strides[1:]))
    to_weights = problem.direction is BACKWARD_WEIGHTS
    epilogue = Epilogue() if to_weights else problem.epilogue.viewed(lambda tensor: _merge(tensor, count))
    return replace(problem, x=_merge(problem.x, count), w=w, y=_merge(problem.y, count), epilogue=epilogue)


def diagonal_blocks(merged: Tensor, like: Tensor) -> Tensor:
    """The groups' own weights, with the shape of `like`, among merged ones."""
    step = like.shape[ITEM] * merged.strides[ITEM] + like.shape[CHANNEL]
    return replace(merged, shape=like.shape, strides=(step, *merged.strides[1:]))
