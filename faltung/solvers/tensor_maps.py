"""A product's operands as NVIDIA's copy engine sees them."""

import math

from faltung.kernels.macros import round_up
from faltung.plans import TensorMap
from faltung.problem import INT8, DType, Tensor
from faltung.problem.tensor import CHANNEL, DEPTH, GROUP, HEIGHT, ITEM, SPATIAL, WIDTH
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, Product
from faltung.solvers.requirements import Refusal

LINE_BYTES = 128
TAPS, _PIXELS = (WIDTH, HEIGHT, DEPTH), (WIDTH, HEIGHT, DEPTH, ITEM)
_MAX_STEP = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial axes


def line_of(dtype: DType) -> int:
    """The elements in one line of a box."""
    return LINE_BYTES // dtype.itemsize


def pitch_of(dtype: DType) -> int:
    """Every stride is a multiple of this."""
    return 16 // dtype.itemsize


def plane_stride(packed: Tensor) -> int:
    return round_up(len(packed.span), pitch_of(packed.dtype))


def map_rank(product: Product) -> int:
    """The spatial axes of the image's map. The fewer, the further its corners can reach."""
    axes = zip(product.tensors[IMAGE].spatial, product.grid, product.reaches, strict=True)
    return next((3 - i for i, axis in enumerate(axes) if axis != (1, 1, range(1))), 1)


def _corners(product: Product) -> list[tuple[int, int]]:
    """Per spatial axis, how far the first and the last pixel's first tap lie from the two ends of the image."""
    axes = zip(product.reaches, product.grid, product.steps, product.tensors[IMAGE].spatial, strict=True)
    return [(reach.start, reach.start + (count - 1) * step - (size - 1)) for reach, count, step, size in axes]


def patch_refusal(product: Product) -> Refusal | None:
    """Why the copy engine cannot gather this image's patches, whatever its layout."""
    half = 2 ** (_CORNER_BITS[map_rank(product)] - 1)
    why = "the copy engine's limit"
    if max(product.steps) > _MAX_STEP:
        return Refusal("stride", f"at most {_MAX_STEP}", product.steps, why)
    if not all(-half <= corner < half for pair in _corners(product) for corner in pair):
        return Refusal("overhang at the borders", f"less than {half}", _corners(product), why)
    if not all(0 < len(reach) <= 2 * half for reach in product.reaches):
        return Refusal("span of the filter", f"1 to {2 * half}", [len(reach) for reach in product.reaches], why)
    return None


def _line_axis(name: str, view: Tensor) -> int:
    return ITEM if name == WEIGHTS and view.strides[ITEM] == 1 and view.dtype != INT8 else CHANNEL


def has_lines_along_rows(product: Product, name: str) -> bool:
    return product.pixel_block > 1 and name != WEIGHTS


def lines_run_along_depth(product: Product, name: str) -> bool:
    if has_lines_along_rows(product, name):
        return product.result == WEIGHTS
    return product.result != WEIGHTS and _line_axis(name, product.tensors[name]) == CHANNEL


def stacks_groups(image: Tensor) -> bool:
    """Whether the map has the groups as further images, instead of as further channels."""
    return not image.is_even((CHANNEL, GROUP)) and image.is_even((ITEM, GROUP))


def is_mappable(name: str, view: Tensor, along_rows: bool = False) -> bool:
    line = WIDTH if along_rows else _line_axis(name, view)
    others = [view.strides[axis] for axis in range(6) if axis != line and view.shape[axis] > 1]
    aligned = math.gcd(view.offset, *others) % pitch_of(view.dtype) == 0 and min(others, default=1) > 0
    merged = () if along_rows else {IMAGE: (CHANNEL, GROUP), WEIGHTS: TAPS, FEATURES: _PIXELS}[name]
    is_even = view.is_even(merged) or (name == IMAGE and stacks_groups(view))
    return aligned and (view.strides[line] == 1 or view.shape[line] == 1) and is_even


def tensor_map(product: Product, name: str, tile: int, planes: int) -> TensorMap:
    """For a mappable operand. kernels/product_wgmma.cl lists the axes, each of which merges some of its own."""
    view, rank = product.tensors[name], map_rank(product)
    terms = product.channel_block
    line, lines = (terms, tile) if lines_run_along_depth(product, name) else (line_of(view.dtype), terms)
    axes: list[tuple[int, ...]]
    along_rows = has_lines_along_rows(product, name)
    if along_rows:
        axes, stacked = [(WIDTH,), (CHANNEL,), (ITEM,), (GROUP,)], -1
    elif name == IMAGE:
        first, last = ((CHANNEL,), (ITEM, GROUP)) if stacks_groups(view) else ((CHANNEL, GROUP), (ITEM,))
        axes, stacked = [first, *((axis,) for axis in SPATIAL[::-1][:rank]), last], -1
    elif name == FEATURES:
        axes, stacked = [(CHANNEL,), _PIXELS, (), (GROUP,)], 2
    else:
        axes, stacked = [(_line_axis(name, view),), TAPS, (ITEM + CHANNEL - _line_axis(name, view),), (GROUP,)], -1
    shape = [view.run(merged)[0] for merged in axes]
    strides = [view.run(merged)[1] or pitch_of(view.dtype) for merged in axes]  # a single element takes any
    if planes > 1:
        strides[stacked] = plane_stride(view) // shape[stacked]
        shape[stacked] *= planes
    if name != IMAGE or along_rows:
        box = (line, 1, lines, 1) if name == WEIGHTS else (line, lines, 1, 1)
        return TensorMap(view.dtype, tuple(shape), tuple(strides[1:]), box)
    corners, steps = tuple(_corners(product)[::-1][:rank]), product.steps[::-1][:rank]
    return TensorMap(view.dtype, tuple(shape), tuple(strides[1:]), (line, lines), corners, steps)
