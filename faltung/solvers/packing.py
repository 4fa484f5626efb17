"""Bringing a problem within the reach of the copy engine and the tensor cores, by copying operands that are not."""

import functools
import math
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, round_up, walking_launch
from faltung.plans import PACKED, DeviceInfo, Launch
from faltung.problem import BFLOAT16, FLOAT32, INT8, DType, Epilogue, Problem, Tensor
from faltung.problem.tensor import CHANNEL, GROUP, ITEM, SPATIAL, WIDTH
from faltung.solvers.cost import launch_ms, traffic_ms
from faltung.solvers.groups import can_merge_groups, with_merged_groups
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, Product, as_one_row, flattened, is_pointwise, product_of
from faltung.solvers.tensor_maps import TAPS, has_lines_along_rows, is_mappable, line_of, pitch_of, plane_stride
from faltung.solvers.workspace import Workspace

_WEIGHTS_ORDER, _IMAGE_ORDER = (GROUP, ITEM, *SPATIAL, CHANNEL), (ITEM, *SPATIAL, GROUP, CHANNEL)
_FEWEST_COLUMNS = 32  # below which tensor cores get no faster


def groups_to_merge(problem: Problem) -> int | None:
    """How many groups to treat as one, with block-diagonal weights, to fill lines. None if no number aligns them."""
    product, groups = product_of(problem), problem.groups
    channels, filters = (product.tensors[name].shape[CHANNEL] for name in (IMAGE, FEATURES))
    dtype = BFLOAT16 if problem.dtype == FLOAT32 else problem.dtype
    counts = [
        count for count in range(1, line_of(dtype) + 1 if can_merge_groups(problem) else 2) if groups % count == 0
    ]
    aligned = [count for count in counts if count == groups or count * channels % pitch_of(dtype) == 0]

    def work(count: int) -> int:
        return (
            groups
            // count
            * round_up(count * channels, line_of(dtype))
            * (_FEWEST_COLUMNS + round_up(count * filters, 32))
        )

    return min(aligned, key=work, default=None)


@dataclass(frozen=True)
class Packing:
    """The product on operands that the tensor cores take, and the copies that make them so."""

    product: Product
    merged: int
    planes: int
    copies: tuple[tuple[Tensor, Tensor], ...]  # source and target
    result: Tensor | None  # the true one, where the product's has its channels last and is turned afterwards
    workspace: Workspace

    @property
    def flushes(self) -> bool:
        """Whether the sums need more accuracy than tensor cores keep."""
        problem = self.product.problem
        return self.planes > 1 or (problem.dtype != INT8 and problem.result.dtype == FLOAT32)

    def copying_ms(self, device: DeviceInfo) -> float:
        sizes = [source.nbytes + self.planes * target.nbytes for source, target in self.copies]
        sizes += [2 * self.result.nbytes] if self.result else []
        return sum(launch_ms(device) + 1.05 * traffic_ms(nbytes, device) for nbytes in sizes)


def _along_rows(product: Product) -> Product | None:
    """A 1x1 layer with each image as one row, if lines along those need no copy and little padding."""
    flat, line = as_one_row(product.problem, most_axes=3), product.channel_block
    if not is_pointwise(flat) or flat.dtype.itemsize != 2:
        return None
    rows, pixels = Product(flat, line, pixel_block=line), flat.x.shape[WIDTH]
    views = [(name, rows.tensors[name]) for name, _ in rows.operands.values() if name != WEIGHTS]
    fits = all(is_mappable(name, view, along_rows=True) for name, view in views)
    return rows if fits and 3 * round_up(pixels, line) <= 4 * pixels else None


def _with_short_slices(product: Product) -> Product:
    """With slices of half a line, if that saves a quarter of the terms."""
    short = replace(product, channel_block=product.channel_block // 2)
    return short if product.result != WEIGHTS and 4 * short.padded_channels <= 3 * product.padded_channels else product


def room_for(name: str, shape: tuple[int, ...], dtype: DType, workspace: Workspace, planes: int = 1) -> Tensor:
    """For a copy of one of a product's tensors, with its channels last and padded to 16 bytes."""
    order = _WEIGHTS_ORDER if name == WEIGHTS else _IMAGE_ORDER
    return workspace.take(dtype, shape, order, planes, pitch_of(dtype), packed=name == WEIGHTS)


def planes_of(problem: Problem) -> int:
    """Two planes of float32 have 16 bits, which is more than TF32 allows itself."""
    return 1 if problem.dtype != FLOAT32 else 2 if problem.allow_tf32 else 3


def as_packed(problem: Problem, planes: int, workspace: Workspace) -> Packing:
    """For operands that lie as `packing_for` would have put them."""
    return Packing(product_of(problem, line_of(problem.dtype)), 1, planes, (), None, workspace)


@functools.lru_cache(maxsize=64)
def packing_for(problem: Problem, device: DeviceInfo) -> Packing:
    planes = planes_of(problem)
    dtype, count = BFLOAT16 if planes > 1 else problem.dtype, groups_to_merge(problem) or 1
    product = Product(with_merged_groups(problem, count), line_of(dtype))
    product, workspace, copies = _along_rows(product) or _with_short_slices(product), Workspace(device), []
    for name, _ in product.operands.values():
        view, is_weights = product.tensors[name], name == WEIGHTS
        if planes > 1 or (is_weights and count > 1) or not is_mappable(name, view, has_lines_along_rows(product, name)):
            target = room_for(name, view.shape, dtype, workspace, planes)
            copies.append((product_of(problem).tensors[name] if is_weights else view, target))
            product = product.with_tensor(name, target)
    result = product.problem.result
    # A phase's pixels would each fill part of a sector.
    is_turned = product.phases[2] > 1 and result.is_aligned(TAPS, 8) and result.is_even(TAPS)
    if is_turned:
        turned = workspace.take(result.dtype, result.shape, _IMAGE_ORDER, pitch=8)
        product = replace(product, problem=product.problem.with_result(turned, product.problem.epilogue))
    return Packing(product, count, planes, tuple(copies), result if is_turned else None, workspace)


def repack(problem: Problem, device: DeviceInfo, source: Tensor, target: Tensor, planes: int) -> Launch:
    if source.is_even(TAPS):
        source, target = flattened(source), flattened(target)
    merged = source.shape[GROUP] // target.shape[GROUP]
    fastest = [axis for axis in source.order if axis != CHANNEL][-1]
    order = [axis for axis in source.order if axis != fastest] + [fastest]
    widths = [lanes for lanes in (8, 4, 2) if lanes * source.dtype.itemsize <= 16 and merged == 1]
    lanes = next((lanes for lanes in widths if source.is_aligned([fastest], lanes)), 1)
    chunk = min(pitch_of(target.dtype), 8)
    most_sharers = 1 << math.ceil(math.log2(ceil_div(target.shape[CHANNEL], chunk)))
    sharers = min(16 if source.channels_last else 4, most_sharers)
    return walking_launch(
        "repack.cl",
        problem.with_result(target, Epilogue()),
        device,
        source,
        [ceil_div(size, chunk * sharers) if axis == CHANNEL else size for axis, size in enumerate(target.shape)],
        order,
        lanes=lanes,
        sharers=sharers,
        defines=dict(
            PLANES=planes,
            CHUNK=chunk,
            SOURCE_ALIGNED=source.shape == target.shape and source.is_aligned([CHANNEL], chunk),
        ),
        sizes=dict(
            CHANNELS=source.shape[CHANNEL],
            OUT_CHANNELS=target.shape[CHANNEL],
            MERGED=merged,
            FILTERS=source.shape[ITEM],
            PLANE_STRIDE=plane_stride(target),
        ),
        reach=target.offset + planes * plane_stride(target),
        weights_only=target.buffer == PACKED,
    )


def turn(problem: Problem, device: DeviceInfo, source: Tensor, target: Tensor) -> Launch:
    """From channels last to channels first, which is a repacking with the pixels in the channels' place."""
    return repack(
        problem, device, flattened(source).swap(CHANNEL, WIDTH), flattened(target).swap(CHANNEL, WIDTH), planes=1
    )
