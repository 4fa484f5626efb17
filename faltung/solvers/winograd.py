"""Winograd's F(m x m, 3 x 3): three transforms around one grouped matrix product, all in the type of the sums."""

import functools
import itertools
import math
from dataclasses import replace
from fractions import Fraction

from faltung.kernels.macros import ceil_div, walking_launch
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import BACKWARD_DATA, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORWARD, Epilogue, Problem, Tensor
from faltung.problem.dtypes import sum_type
from faltung.problem.tensor import CHANNEL, DEPTH, GROUP, HEIGHT, ITEM, SPATIAL, WIDTH
from faltung.solvers.base import Family, Solver
from faltung.solvers.chunks import chunks
from faltung.solvers.cost import launch_ms, traffic_ms
from faltung.solvers.implicit_gemm import GEMM_SPACE, gemm_launches, gemm_ms, gemm_space
from faltung.solvers.requirements import at_most, equals, one_of
from faltung.solvers.space import Config, Space
from faltung.solvers.workspace import Workspace

_TAPS = 3
Matrix = list[list[Fraction]]


def transforms(points: tuple[Fraction, ...]) -> tuple[Matrix, Matrix, Matrix]:
    """The matrices for the image, the filter and the result that interpolate at these points and at infinity."""

    def with_roots(roots: list[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)]
        for root in roots:
            coefficients = [
                lower - root * same for lower, same in itertools.pairwise([Fraction(0), *coefficients, Fraction(0)])
            ]
        return [*coefficients, Fraction(0)][: len(points) + 1]

    def powers(count: int) -> Matrix:
        return [[point**i for i in range(count)] for point in points] + [
            [Fraction(i == count - 1) for i in range(count)]
        ]

    others = [[other for other in points if other != point] for point in points]
    divisors = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    image = [with_roots(roots) for roots in (*others, list(points))]
    filters = [[value / divisor for value in row] for row, divisor in zip(powers(_TAPS), [*divisors, 1], strict=True)]
    return image, filters, [list(column) for column in zip(*powers(len(points) + 2 - _TAPS), strict=True)]


def _as_forward(problem: Problem) -> Problem:
    """With stride 1, the data gradient is a forward pass with the filter flipped and its channels exchanged."""
    if problem.direction is FORWARD:
        return problem
    backwards = range(_TAPS - 1, -1, -1)
    w = problem.w.swap(ITEM, CHANNEL).take(HEIGHT, backwards).take(WIDTH, backwards)
    padding = (0, *(_TAPS - 1 - pad for pad in problem.padding[1:]))
    return replace(problem, direction=FORWARD, x=problem.y, w=w, y=problem.x, padding=padding)


class Winograd(Solver):
    """For a tile of m x m results, (m + 2)**2 multiplications a pair of channels, where the direct way needs 9 m**2."""

    family = Family.WINOGRAD
    space = GEMM_SPACE

    def __init__(self, number: int, points: tuple[Fraction, ...], most_channels: int) -> None:
        self.tile, self.points = len(points) + 2 - _TAPS, (len(points) + 1) ** 2
        self.name, self.id = f"winograd_{self.tile}x{self.tile}", number
        self._transforms = transforms(points)
        self.requires = (
            one_of("direction", FORWARD, BACKWARD_DATA),
            one_of("dtype", FLOAT32, FLOAT16, BFLOAT16, FLOAT64, why="the transforms round"),
            equals("filter_size", (1, _TAPS, _TAPS), why="the transforms are derived for three taps"),
            equals("stride", (1, 1, 1), why="a tile's outputs must be adjacent"),
            equals("dilation", (1, 1, 1), why="a tile's inputs must be adjacent"),
            at_most("padding in depth", lambda problem: problem.padding[0] + problem.padding_after[0], 0),
            at_most("channels in a sum", lambda p: p.operands[0].shape[CHANNEL], most_channels, "the error grows"),
        )

    def _products(self, problem: Problem, device: DeviceInfo) -> tuple[Workspace, list[tuple[Problem, Problem]]]:
        """The chunks, each with its product of transformed images and filters."""
        problem, workspace, dtype = _as_forward(problem), Workspace(device), sum_type(problem.dtype)
        groups, filters, channels = self.points * problem.groups, *problem.w.shape[ITEM:DEPTH]
        w = workspace.take(dtype, (groups, filters, channels, 1, 1, 1), (GROUP, *SPATIAL, CHANNEL, ITEM), packed=True)
        depth, _, width = problem.y.spatial
        band_bytes = groups * (channels + filters) * depth * ceil_div(width, self.tile) * dtype.itemsize
        channels_last = device.is_cpu or problem.x.channels_last
        order = (GROUP, ITEM, *SPATIAL, CHANNEL) if channels_last else (GROUP, CHANNEL, ITEM, *SPATIAL)
        products, start = [], workspace.used
        for chunk in reversed(chunks(problem, device, workspace.free_bytes - 256, band_bytes, self.tile)):
            workspace.used = start
            tiles = (depth, *(ceil_div(size, self.tile) for size in chunk.y.spatial[1:]))
            x, y = (workspace.take(dtype, (groups, chunk.batch, size, *tiles), order) for size in (channels, filters))
            products.append((chunk, Problem(FORWARD, x, w, y)))
        workspace.used = workspace.peak
        return workspace, products[::-1]

    def _transform(self, which: int, chunk: Problem, device: DeviceInfo, images: Tensor, points: Tensor) -> Launch:
        matrix, from_points = self._transforms[which], which == 2
        suffix = "" if points.dtype == FLOAT64 else "f"
        rows = ("{" + ", ".join(f"{float(value)!r}{suffix}" for value in row) + "}" for row in matrix)
        padding = chunk.padding if which == 0 else (0, 0, 0)
        on_cpu = [axis for axis in points.order if axis != (ITEM if which == 1 else CHANNEL)]
        return walking_launch(
            "winograd.cl",
            chunk if from_points else chunk.with_result(points, Epilogue()),
            device,
            points if from_points else images,
            (chunk.groups, *points.shape[1:]),
            (*on_cpu, ITEM if which == 1 else CHANNEL) if device.is_cpu else points.order,
            lanes=device.vector_width if device.is_cpu else 1,
            defines=dict(
                MATRIX=f"{{{', '.join(rows)}}}",
                FROM=len(matrix[0]),
                TO=len(matrix),
                FROM_POINTS=from_points,
                STEP=self.tile,
            ),
            sizes=dict(
                G=chunk.groups, H=images.shape[HEIGHT], W=images.shape[WIDTH], PAD_H=padding[1], PAD_W=padding[2]
            ),
            weights_only=which == 1,
        )

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        return gemm_space(problem, device)

    @functools.lru_cache(maxsize=16)  # noqa: B019  solvers live as long as the process
    def _first_product(self, problem: Problem, device: DeviceInfo) -> tuple[Problem, int]:
        products = self._products(problem, device)[1]
        return products[0][1], len(products)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        product, count = self._first_product(problem, device)
        slowdown = 3 if device.is_cpu and not problem.x.channels_last else 1.3
        moved = count * (product.x.nbytes + product.y.nbytes) + product.w.nbytes + problem.nbytes
        transforming = (2 * count + 1) * launch_ms(device) + slowdown * traffic_ms(moved, device)
        return transforming + count * gemm_ms(product, device, config)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        workspace, products = self._products(problem, device)
        first, product = products[0]
        launches = [self._transform(1, first, device, first.w, product.w)]
        for chunk, product in products:
            launches.append(self._transform(0, chunk, device, chunk.x, product.x))
            launches += gemm_launches(product, device, config, workspace)
            launches.append(self._transform(2, chunk, device, chunk.y, product.y))
        return workspace.plan(launches)


WINOGRAD_2X2 = Winograd(1002, (Fraction(0), Fraction(1), Fraction(-1)), most_channels=8192)
# These points give half the error of the usual 0, ±1, ±2.
WINOGRAD_4X4 = Winograd(1003, tuple(map(Fraction, ("0", "5/8", "-5/8", "3/2", "-3/2"))), most_channels=1024)
