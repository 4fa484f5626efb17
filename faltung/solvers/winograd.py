"""Winograd's algorithm: transforms around one grouped product, all at least as exact as the type of the sums."""

from copy import copy
from dataclasses import replace

from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_WEIGHTS, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Epilogue, Problem
from faltung.problem.tensor import CHANNEL
from faltung.solvers import wgmma
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import launch_ms, traffic_ms
from faltung.solvers.implicit_gemm import GEMM_SPACE, gemm_launches, gemm_ms, gemm_space
from faltung.solvers.interpolation import transforms
from faltung.solvers.packing import as_packed, planes_of
from faltung.solvers.points import Points, points_for
from faltung.solvers.product import spans
from faltung.solvers.requirements import Requirement, at_least, at_most, equals, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.splits import add_splits
from faltung.solvers.workspace import Workspace


def _spare_padding(problem: Problem) -> int:
    pads = zip(problem.padding, problem.padding_after, spans(problem), strict=True)
    return max(max(before, after) - span for before, after, span in list(pads)[:2])


def _summed(problem: Problem) -> int:
    return 0 if problem.direction is BACKWARD_WEIGHTS else problem.operands[0].shape[CHANNEL]


class Winograd(Solver):
    """With n points along an axis, a block of n + 1 - taps results takes n multiplications instead of taps each.

    `points` is for the height and the width, and `taps` lists the sizes of a filter along an axis that has several.
    """

    family, revision = Family.WINOGRAD, 2
    space = GEMM_SPACE
    operands: tuple[Requirement, ...] = (one_of("dtype", FLOAT32, FLOAT16, BFLOAT16, FLOAT64, why="transforms round"),)

    def __init__(self, name: str, id: int, points: tuple[int, int], taps: tuple[int, ...], most_channels: int) -> None:
        self.name, self.id, self._counts = name, id, points
        self.requires = (
            *self.operands,
            *(one_of(f"filter_{axis}", *taps) for axis, n in zip(("height", "width"), points, strict=True) if n > 1),
            equals("stride", (1, 1, 1), why="a tile's outputs must be adjacent"),
            at_least("batch", lambda problem: problem.batch, 1),
            at_most("padding beyond the filter's span in depth or height", _spare_padding, 0),
            at_most("channels in a sum", _summed, most_channels, "the error grows"),
        )

    def _planes(self, problem: Problem) -> int:
        return 1

    def _product_ms(self, product: Problem, points: Points, config: Config) -> float:
        return gemm_ms(product, points.device, config)

    def _multiply(self, product: Problem, points: Points, config: Config, workspace: Workspace) -> list[Launch]:
        return gemm_launches(product, points.device, config, workspace)

    def _points(self, problem: Problem, device: DeviceInfo) -> Points:
        sizes = zip(self._counts, problem.filter_size[1:], strict=True)
        height, width = (transforms(count, taps if count > 1 else 1) for count, taps in sizes)
        return points_for(problem, device, (height, width), self._planes(problem))

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return gemm_space(problem, device)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        points = self._points(problem, device)
        (_, product), count = points.products[0], len(points.products)
        slowdown = 3 if device.is_cpu and not problem.x.channels_last else 1.3
        x, w, y = (t.nbytes * (1 if t is product.result else points.planes) for t in (product.x, product.w, product.y))
        moving = slowdown * traffic_ms(count * (x + y) + w + problem.nbytes, device)
        return (2 * count + 1) * launch_ms(device) + moving + count * self._product_ms(product, points, config)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        points = self._points(problem, device)
        (first, product), workspace = points.products[0], copy(points.workspace)
        weights, count, to_weights = product.w, len(points.products), problem.direction is BACKWARD_WEIGHTS
        launches = [] if to_weights else [points.transform("filters", first, first.w, weights)]
        for chunk, each in points.products:
            launches.append(points.transform("image", chunk, chunk.x, each.x))
            features = [points.transform("features", chunk, chunk.y, each.y, back=not to_weights)]
            multiplying = self._multiply(each, points, config, workspace)
            launches += features + multiplying if to_weights else multiplying + features
        if to_weights and count > 1:
            weights = replace(weights, offset=weights.offset + count * weights.size)
            launches.append(add_splits(first.with_result(weights, Epilogue()), device, product.w, count))
        if to_weights:
            launches.append(points.transform("filters", first, first.w, weights, back=True))
        return workspace.plan(launches)


class WinogradOnWgmma(Winograd):
    """The transforms write planes of bfloat16 for Hopper's tensor cores."""

    space = wgmma.Wgmma.space
    operands = (
        feature("wgmma"),
        one_of("dtype", FLOAT32, why="other types are faster without it"),
        wgmma.patches_can_be_gathered,
    )

    def _planes(self, problem: Problem) -> int:
        return planes_of(problem)

    def _product_ms(self, product: Problem, points: Points, config: Config) -> float:
        return wgmma.schedule_for(as_packed(product, points.planes, points.workspace), points.device, config)[0]

    def _multiply(self, product: Problem, points: Points, config: Config, workspace: Workspace) -> list[Launch]:
        used, packing = workspace.used, as_packed(product, points.planes, workspace)
        launches = wgmma.multiply(product, packing, points.device, config, workspace)
        workspace.used = used
        return launches

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        points = self._points(problem, device)
        return wgmma.space_for(as_packed(points.products[0][1], points.planes, points.workspace))


WINOGRADS = (
    Winograd("winograd_2x2", 1002, (4, 4), (3,), most_channels=8192),
    Winograd("winograd_4x4", 1003, (6, 6), (3,), most_channels=1024),
    Winograd("winograd_rows", 1010, (1, 8), (3, 4, 5, 6, 7), most_channels=1024),
    WinogradOnWgmma("winograd_4x4_wgmma", 1011, (6, 6), (3,), most_channels=2048),
    WinogradOnWgmma("winograd_rows_wgmma", 1012, (1, 8), (3, 4, 5, 6, 7), most_channels=2048),
)
