"""Winograd's algorithm: transforms around one grouped product, all at least as exact as the type of the sums."""

import functools
import math
from copy import copy

from faltung.plans import DeviceInfo, Plan
from faltung.problem import BACKWARD_WEIGHTS, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Problem
from faltung.problem.tensor import CHANNEL
from faltung.solvers import register_tiles, wgmma
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import launch_ms, packing_ms, traffic_ms
from faltung.solvers.implicit_gemm import GEMM_SPACE
from faltung.solvers.lines import lanes_of
from faltung.solvers.packing import planes_of
from faltung.solvers.product import spans
from faltung.solvers.requirements import Refusal, Requirement, at_least, at_most, equals, feature, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.winograd_engines import OnRegisters, OnTiles, OnWgmma
from faltung.solvers.winograd_matrices import transforms
from faltung.solvers.winograd_points import Points, points_for


def _spare_padding(problem: Problem) -> int:
    pads = zip(problem.padding, problem.padding_after, spans(problem), strict=True)
    return max(max(before, after) - span for before, after, span in list(pads)[:2])


def _has_few_channels(most: int, points: tuple[int, int], problem: Problem, device: DeviceInfo) -> Refusal | None:
    """A CPU sums in two levels, and so can take more. Past 16, the taps of axes with one point count too."""
    kept = math.prod(taps for taps, count in zip(problem.filter_size, (1, *points), strict=True) if count == 1)
    channels, most = problem.operands[0].shape[CHANNEL], most * (4 if device.is_cpu else 1) * 16 // max(kept, 16)
    if problem.direction is BACKWARD_WEIGHTS or channels <= most:
        return None
    return Refusal("channels in a sum", f"at most {most}", channels, "the error grows")


class Winograd(Solver):
    """With n points along an axis, a block of n + 1 - taps results takes n multiplications instead of taps each.

    `points` is for the height and the width, and `taps` lists the sizes of a filter along an axis that has several.
    """

    family, revision = Family.WINOGRAD, 2
    space, _on_wgmma = GEMM_SPACE | register_tiles.SPACE, False
    operands: tuple[Requirement, ...] = (one_of("dtype", FLOAT32, FLOAT16, BFLOAT16, FLOAT64, why="transforms round"),)

    def __init__(self, name: str, id: int, points: tuple[int, int], taps: tuple[int, ...], most_channels: int) -> None:
        self.name, self.id, self._counts = name, id, points
        self.requires = (
            *self.operands,
            *(one_of(f"filter_{axis}", *taps) for axis, n in zip(("height", "width"), points, strict=True) if n > 1),
            equals("stride", (1, 1, 1), why="a tile's outputs must be adjacent"),
            at_least("batch", lambda problem: problem.batch, 1),
            at_most("padding beyond the filter's span in depth or height", _spare_padding, 0),
            functools.partial(_has_few_channels, most_channels, points),
            at_most("dilation", lambda problem: max(problem.dilation), 32),
        )

    def _points(self, problem: Problem, device: DeviceInfo, config: Config | None, most: int | None = 1) -> Points:
        sizes = zip(self._counts, problem.filter_size[1:], strict=True)
        height, width = (transforms(count, taps if count > 1 else 1) for count, taps in sizes)
        strip = lanes_of(problem, device) * (config.vectors if config else 1) if device.is_cpu else 0
        return points_for(problem, device, (height, width), planes_of(problem) if self._on_wgmma else 1, strip, most)

    def _engine(self, device: DeviceInfo) -> type[OnTiles]:
        return OnWgmma if self._on_wgmma else OnRegisters if device.is_cpu else OnTiles

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        points = self._points(problem, device, None)
        return self._engine(device).space_for(points.products[0][1], points)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        points = self._points(problem, device, config)
        (_, product), count = points.products[0], points.count
        x, w, y = (t.nbytes * (1 if t is product.result else points.planes) for t in (product.x, product.w, product.y))
        images = traffic_ms(count * (x + y), device, is_reused=x + y < 2**24) + traffic_ms(problem.nbytes, device)
        images *= 1.6 if device.is_cpu and not problem.x.channels_last else 1.3
        if problem.direction is BACKWARD_WEIGHTS:
            filters = launch_ms(device) + 1.5 * traffic_ms(w * (1 + count * (count > 1)) + problem.w.nbytes, device)
        else:
            filters = packing_ms(1.3 * (w + problem.w.nbytes), device)
        return (
            images + filters + count * (2 * launch_ms(device) + self._engine(device).time_ms(product, points, config))
        )

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        points, engine = self._points(problem, device, config, most=None), self._engine(device)
        (first, _), workspace = points.products[0], copy(points.workspace)
        weights, to_weights = points.products[-1][1].w, problem.direction is BACKWARD_WEIGHTS
        launches = [] if to_weights else [engine.transform(points, config, "filters", first, first.w, weights)]
        for chunk, each in points.products:
            launches.append(engine.transform(points, config, "image", chunk, chunk.x, each.x))
            features = [engine.transform(points, config, "features", chunk, chunk.y, each.y, back=not to_weights)]
            multiplying = engine.multiply(each, points, config, workspace)
            workspace.used = points.workspace.used
            launches += features + multiplying if to_weights else multiplying + features
        if to_weights:
            launches.append(engine.transform(points, config, "filters", first, first.w, weights, back=True))
        return workspace.plan(launches)


class WinogradOnWgmma(Winograd):
    """The transforms write planes of bfloat16 for Hopper's tensor cores."""

    space, _on_wgmma = wgmma.Wgmma.space, True
    operands = (
        feature("wgmma"),
        one_of("dtype", FLOAT32, why="other types are faster without it"),
        at_least("channels and filters in a group", lambda problem: min(problem.w.shape[1:3]), 2, why="alignment"),
        wgmma.patches_can_be_gathered,
    )


WINOGRADS = (
    Winograd("winograd_2x2", 1002, (4, 4), (3,), most_channels=8192),
    Winograd("winograd_4x4", 1003, (6, 6), (3,), most_channels=1024),
    Winograd("winograd_rows", 1010, (1, 8), (3, 4, 5, 6, 7), most_channels=1024),
    WinogradOnWgmma("winograd_4x4_wgmma", 1011, (6, 6), (3,), most_channels=2048),
    WinogradOnWgmma("winograd_rows_wgmma", 1012, (1, 8), (3, 4, 5, 6, 7), most_channels=2048),
)
