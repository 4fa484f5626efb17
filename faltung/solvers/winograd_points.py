"""A problem as products of Winograd's points, and the launches that lead there and back. See kernels/winograd.cl."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, walking_launch
from faltung.plans import PACKED, DeviceInfo, Launch
from faltung.problem import BACKWARD_WEIGHTS, BFLOAT16, FLOAT64, Epilogue, Problem, Tensor
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import CHANNEL, GROUP, HEIGHT, ITEM, SPATIAL, WIDTH
from faltung.solvers.chunks import chunks
from faltung.solvers.lines import FILTERS_LAST, lanes_of, spread_out
from faltung.solvers.product import spans, without_data_gradient
from faltung.solvers.tensor_maps import pitch_of, plane_stride
from faltung.solvers.winograd_matrices import Axes, spelled
from faltung.solvers.workspace import Workspace

_CHANNELS_LAST, _PIXELS_LAST = (GROUP, ITEM, *SPATIAL, CHANNEL), (GROUP, CHANNEL, ITEM, *SPATIAL)
_CACHE_BYTES = 2**23  # of a chunk's points on a CPU, unless the weights, which each chunk reads, are large


def _cropped(chunk: Problem) -> Problem:
    """Without the rows of x that no tap meets."""
    depth, pad, width = chunk.padding
    rows = range(max(-pad, 0), min(chunk.y.shape[HEIGHT] - pad + spans(chunk)[1], chunk.x.shape[HEIGHT]))
    return replace(chunk, x=chunk.x.take(HEIGHT, rows), padding=(depth, max(pad, 0), width))


@dataclass(frozen=True)
class Points:
    """The `count` chunks, each with its product. Those of a weight gradient each add the one before."""

    axes: Axes
    planes: int
    device: DeviceInfo
    products: tuple[tuple[Problem, Problem], ...]
    count: int
    workspace: Workspace

    def transform(self, name: str, chunk: Problem, images: Tensor, points: Tensor, back: bool = False) -> Launch:
        """`name` is that of one of the Transforms. Only the way back applies the chunk's epilogue."""
        defines = spelled(self.axes, name, back, chunk.dtype == FLOAT64) | dict(PLANES=1 if back else self.planes)
        sizes = dict(G=chunk.groups, H=images.shape[HEIGHT], W=images.shape[WIDTH], PLANE_STRIDE=plane_stride(points))
        for i, (letter, axis) in enumerate(zip("HW", self.axes, strict=True), start=1):
            is_spread = axis.points > 1 and name != "filters"
            defines[f"GAP_{letter}"] = chunk.dilation[i] if is_spread else 1
            sizes[f"PAD_{letter}"] = chunk.padding[i] if is_spread and name == "image" else 0

        source, target = (points, images) if back else (images, points)
        along, lanes, sharers, order = self._walk(images, points, back)
        shape = [chunk.groups, *points.shape[1:]]
        by_columns = back and along == WIDTH and name == "features"
        if by_columns:
            shape[WIDTH] = images.shape[WIDTH]
        sizes["LENGTH"], shape[along] = shape[along], ceil_div(shape[along], lanes * sharers)
        defines |= dict(ALONG=along, BY_COLUMNS=by_columns, OUT_LANES=lanes)
        for part, tensor in ("SOURCE", source), ("OUT", target):
            defines[f"{part}_ALIGNED"] = tensor.is_aligned([along], lanes)
        return walking_launch(
            "winograd.cl",
            chunk if back else chunk.with_result(points, Epilogue()),
            self.device,
            source,
            shape,
            order,
            lanes=1,
            sharers=sharers,
            defines=defines,
            sizes=sizes,
            reach=points.offset + self.planes * plane_stride(points),
            weights_only=points.buffer == PACKED,
        )

    def _walk(self, images: Tensor, points: Tensor, back: bool) -> tuple[int, int, int, tuple[int, ...]]:
        """The axis of the vectors, their lanes, the work-items that take neighbouring ones, and the order."""
        is_split = self.planes > 1 and not back
        along = CHANNEL if is_split else [axis for axis in points.order if axis != GROUP][-1]
        if along not in (ITEM, CHANNEL) or images.order[-1] == along:
            return along, 1 + is_split, 1, points.order
        return along, 1 + is_split, 8, images.order


@functools.lru_cache(maxsize=32)
def points_for(problem: Problem, device: DeviceInfo, axes: Axes, planes: int, strip: int, most: int | None) -> Points:
    """With several planes, the operands of the products are the first of them. A CPU packs filters in strips.

    An estimate can do with the `most` first products.
    """
    problem = without_data_gradient(problem)
    workspace, exact, to_weights = Workspace(device), sum_type(problem.dtype), problem.direction is BACKWARD_WEIGHTS
    groups, (filters, channels) = problem.groups * math.prod(axis.points for axis in axes), problem.w.shape[1:3]
    is_kept = (True, *(axis.points == 1 for axis in axes))

    def kept(values: tuple[int, ...], others: tuple[int, ...] = (1, 1, 1)) -> tuple[int, ...]:
        return tuple(value if keeps else other for value, other, keeps in zip(values, others, is_kept, strict=True))

    def blocks(y: Tensor) -> tuple[int, ...]:
        along = zip(y.spatial[1:], problem.dilation[1:], axes, strict=True)
        return kept(y.spatial, (1, *(min(gap, size) * ceil_div(size, gap * axis.step) for size, gap, axis in along)))

    def plain(shape: tuple[int, ...], order: tuple[int, ...], packed: bool = False) -> Tensor:
        if device.is_cpu:
            return spread_out(workspace, exact, shape, order, strip if packed else lanes_of(problem, device), packed)
        return workspace.take(exact, shape, order, packed=packed)

    def operand(shape: tuple[int, ...], order: tuple[int, ...], packed: bool = False) -> Tensor:
        if planes == 1:
            return plain(shape, order, packed)
        return workspace.take(BFLOAT16, shape, _CHANNELS_LAST, planes, pitch_of(BFLOAT16), packed)

    weights = (groups, filters, channels, *kept(problem.filter_size))
    w = None if to_weights else operand(weights, FILTERS_LAST, packed=True)
    band_rows = axes[0].step * (1 if is_kept[1] else problem.dilation[1])
    size = max(exact.itemsize, 2 * planes)
    band_bytes = groups * (channels + filters + 16) * math.prod(blocks(problem.y)[::2]) * size * band_rows
    cached = max(_CACHE_BYTES, 3 * math.prod(weights) * exact.itemsize) if device.is_cpu else 2**62
    pieces = chunks(problem, device, min(workspace.free_bytes // 2, cached), band_bytes // axes[0].step, band_rows)
    copies = min(len(pieces), 2)
    shares = w or plain((copies * groups, *weights[1:]), _CHANNELS_LAST if planes > 1 else FILTERS_LAST)
    order = _CHANNELS_LAST if device.is_cpu or problem.x.channels_last else _PIXELS_LAST
    products, start = list[tuple[Problem, Problem]](), workspace.used
    for i, chunk in enumerate(map(_cropped, itertools.islice(pieces, most))):
        workspace.used, grid = start, blocks(chunk.y)
        x = operand((groups, chunk.batch, channels, *kept(chunk.x.spatial, grid)), order)
        features = (groups, chunk.batch, filters, *grid)
        y = operand(features, order) if to_weights else plain(features, order)
        own = w or shares.take(GROUP, range(i % 2 * groups, (i % 2 + 1) * groups))
        adding = Epilogue(residual=products[-1][1].w if to_weights and products else None)
        geometry = dict(padding=kept(chunk.padding, (0, 0, 0)), dilation=kept(chunk.dilation))
        products.append((chunk, Problem(problem.direction, x, own, y, epilogue=adding, **geometry)))  # type: ignore[arg-type]
    workspace.used = workspace.peak
    return Points(axes, planes, device, tuple(products), len(pieces), workspace)
