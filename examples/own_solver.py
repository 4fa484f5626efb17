"""A solver from outside the package. Find verifies it, tunes it, and ranks it among the others."""

import numpy as np

import faltung
from faltung.kernels.macros import ceil_div, geometry, launch
from faltung.plans import DeviceInfo, Plan
from faltung.problem import FORWARD, Problem
from faltung.solvers import Config, equals

SOURCE = """
#include "epilogue.h"

KERNEL pointwise(global const STORED(X_TYPE) *x, global const STORED(FILTER_TYPE) *filter, EPILOGUE_PARAMETERS) {
    index_t rest = work_item();
    const index_t w = digit(&rest, W), h = digit(&rest, H), d = digit(&rest, D);
    const index_t k = digit(&rest, K), n = digit(&rest, N), g = rest;
    if (g >= G) return;
    sum_t sum = 0;
    for (index_t c = 0; c < C; c++)
        sum += READ(X_TYPE, sum_t, 1, x + POSITION(X, g, n, c, d, h, w)) *
               READ(FILTER_TYPE, sum_t, 1, filter + POSITION(FILTER, g, k, c, 0, 0, 0));
    store_one(EPILOGUE_ARGUMENTS, site_at(sizes, g, n, k, d, h, w), sum);
}
"""


class Pointwise(faltung.Solver):
    name = "pointwise"
    requires = (
        equals("direction", FORWARD),
        equals("filter_size", (1, 1, 1)),
        equals("stride", (1, 1, 1)),
        equals("padding", (0, 0, 0)),
        equals("padding_after", (0, 0, 0)),
    )
    space = faltung.Space(group_size=(64, 128, 256))

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        reads, size = {"X": problem.x, "FILTER": problem.w}, config.group_size
        groups = ceil_div(problem.y.size, size)
        return Plan(
            (
                launch(
                    SOURCE, "pointwise", problem, device, reads, groups=groups, group_size=size, sizes=geometry(problem)
                ),
            )
        )


faltung.register(Pointwise())
x, w = np.ones((2, 8, 32, 32), np.float32), np.ones((4, 8, 1, 1), np.float32)

ranking = faltung.find(x, w, tune=True, seconds=2)
for solution in ranking.solutions:
    print(f"{solution.time_ms:8.4f} ms  {solution.choice}")

assert "pointwise" not in ranking.reasons()
assert (faltung.conv(x, w, solver="pointwise", alpha=0.5) == 4).all()
