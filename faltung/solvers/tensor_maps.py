"""A product's operands as NVIDIA's copy engine sees them, and the copies that bring other layouts within its reach."""

import math
from dataclasses import replace

from faltung.kernels.macros import ceil_div, walking_launch
from faltung.plans import PACKED, DeviceInfo, Launch, TensorMap
from faltung.problem import Epilogue, Problem, Tensor
from faltung.problem.tensor import CHANNEL, DEPTH, GROUP, HEIGHT, ITEM, SPATIAL, WIDTH
from faltung.solvers.product import FEATURES, IMAGE, WEIGHTS, Product
from faltung.solvers.requirements import Refusal
from faltung.solvers.workspace import Workspace

LINE = 64  # the elements in one line of a box
_PITCH = 8  # strides are multiples of 16 bytes
_MAX_STEP = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial axes
_TAPS, _PIXELS = (WIDTH, HEIGHT, DEPTH), (WIDTH, HEIGHT, DEPTH, ITEM)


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
    return ITEM if name == WEIGHTS and view.strides[ITEM] == 1 else CHANNEL


def lines_run_along_depth(product: Product, name: str) -> bool:
    return product.result != WEIGHTS and _line_axis(name, product.tensors[name]) == CHANNEL


def is_mappable(name: str, view: Tensor) -> bool:
    line = _line_axis(name, view)
    others = [view.strides[axis] for axis in range(6) if axis != line and view.shape[axis] > 1]
    aligned = math.gcd(view.offset, *others) % _PITCH == 0 and min(others, default=1) > 0
    merged = {IMAGE: (CHANNEL, GROUP), WEIGHTS: _TAPS, FEATURES: _PIXELS}[name]
    return aligned and (view.strides[line] == 1 or view.shape[line] == 1) and len(view.run(merged)[2]) == len(merged)


def _recipe(view: Tensor, axes: list[tuple[int, ...]], box: tuple[int, ...], **patches: tuple) -> TensorMap:  # type: ignore[type-arg]
    """Each axis of the map merges some of the tensor's. One with a single element takes any valid stride."""
    runs = [view.run(merged) for merged in axes]
    strides = tuple(step or _PITCH for _, step, _ in runs[1:])
    return TensorMap(view.dtype, tuple(length for length, _, _ in runs), strides, box, **patches)


def tensor_map(product: Product, name: str, tile: int) -> TensorMap:
    """For an operand that is mappable. kernels/product_wgmma.cl lists the axes."""
    view, lines = product.tensors[name], tile if lines_run_along_depth(product, name) else LINE
    if name == IMAGE:
        rank = map_rank(product)
        axes = [(CHANNEL, GROUP), *((axis,) for axis in SPATIAL[::-1][:rank]), (ITEM,)]
        corners, steps = tuple(_corners(product)[::-1][:rank]), product.steps[::-1][:rank]
        return _recipe(view, axes, (LINE, lines), corners=corners, steps=steps)
    if name == FEATURES:
        return _recipe(view, [(CHANNEL,), _PIXELS, (), (GROUP,)], (LINE, lines, 1, 1))
    line = _line_axis(name, view)
    return _recipe(view, [(line,), _TAPS, (ITEM + CHANNEL - line,), (GROUP,)], (LINE, 1, lines, 1))


def packed_like(name: str, view: Tensor, workspace: Workspace) -> Tensor:
    """Room for a mappable copy."""
    order = (GROUP, ITEM, *SPATIAL, CHANNEL) if name == WEIGHTS else (ITEM, *SPATIAL, GROUP, CHANNEL)
    return workspace.take(view.dtype, view.shape, order, pitch=_PITCH, packed=name == WEIGHTS)


def _flat(tensor: Tensor) -> Tensor:
    length, step, _ = tensor.run(_TAPS)
    return replace(tensor, shape=(*tensor.shape[:3], 1, 1, length), strides=(*tensor.strides[:3], 0, 0, step))


def repack(problem: Problem, device: DeviceInfo, source: Tensor, target: Tensor) -> Launch:
    if len(source.run(_TAPS)[2]) == 3:
        source, target = _flat(source), _flat(target)
    fastest = [axis for axis in source.order if axis != CHANNEL][-1]
    order = [axis for axis in source.order if axis != fastest] + [fastest]
    lanes = next(lanes for lanes in (8, 4, 2, 1) if lanes == 1 or source.is_aligned([fastest], lanes))
    channels = source.shape[CHANNEL]
    octets = min(8 if source.channels_last else max(lanes, 2), 1 << (ceil_div(channels, 8) - 1).bit_length())
    shape = [ceil_div(size, 8 * octets) if axis == CHANNEL else size for axis, size in enumerate(source.shape)]
    return walking_launch(
        "repack.cl",
        problem.with_result(target, Epilogue()),
        device,
        source,
        shape,
        order,
        lanes=lanes,
        sharers=octets,
        defines={},
        sizes=dict(CHANNELS=channels),
        weights_only=target.buffer == PACKED,
    )
