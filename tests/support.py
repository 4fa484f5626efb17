"""What tests share: problems from commands, PyTorch as the oracle, and solvers with planted faults."""

import functools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from nvidia_gpus import A100, H100

from faltung import solvers
from faltung.driver.commands import parse
from faltung.problem import BACKWARD_WEIGHTS, Tensor
from faltung.problem.tensor import CHANNEL, ITEM, WIDTH, dense_strides
from faltung.reference.naive import naive_plan
from faltung.reference.trial import Trial
from faltung.runtime import Executable

ROOT = Path(__file__).parent.parent
NHWC = "-I NHWC -f NHWC -O NHWC"
NDHWC = "-I NDHWC -f NDHWC -O NDHWC"
# A CPU runs the kernels for GPUs too, so that they are tested where there is none.
STYLES = {
    "cpu": replace(H100, is_cpu=True, vector_width=8, local_bytes=2**18, features=frozenset()),
    "gpu": replace(H100, compute_units=8, features=frozenset()),
    "ampere": replace(A100, compute_units=3),
    "hopper": replace(H100, compute_units=3),
}


@functools.cache
def problems(command):
    return list(parse(command.split()).problems.values())


def problem(command):
    return problems(command)[0]


def run_plan(problem, plan, device):
    trial, executable = Trial(problem, device), Executable(device, plan)
    trial.run(executable)
    return trial, executable


def python(code, *arguments, timeout=300, **variables):
    """Runs code in a new process."""
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def torch_results(x, w, dy=None, *, stride=1, padding=0, dilation=1, groups=1, transposed=False, output_padding=0):
    """y in float64, and with dy both gradients too. Padding is a number, or a (before, after) pair per axis."""
    import torch  # slow to import, and many tests do without

    x, w = (torch.tensor(np.asarray(array, np.float64).copy(), requires_grad=True) for array in (x, w))
    rank = w.ndim - 2
    pairs = [(padding, padding)] * rank if isinstance(padding, int) else padding
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    if transposed:
        y = getattr(torch, f"conv_transpose{rank}d")(x, w, None, stride, 0, output_padding, groups, dilation)
        y = torch.nn.functional.pad(y, [-amount for amount in amounts])
    else:
        y = getattr(torch, f"conv{rank}d")(torch.nn.functional.pad(x, amounts), w, None, stride, 0, dilation, groups)
    if dy is None:
        return y.detach().numpy()
    y.backward(torch.tensor(np.asarray(dy, np.float64).copy()))
    return y.detach().numpy(), x.grad.numpy(), w.grad.numpy()


class Planted(solvers.Solver):
    """Claims every problem and to be the fastest, but runs the naive kernel on a distorted one."""

    def __init__(self, distort):
        self.name, self._distort = distort.__name__, distort

    def estimate_ms(self, problem, device, config):
        return 1e-9

    def plan(self, problem, device, config):
        return naive_plan(self._distort(problem), device)


def nchw_only(problem):
    x, w, y = (
        Tensor(t.buffer, t.dtype, t.shape, dense_strides(t.shape, range(6))) for t in (problem.x, problem.w, problem.y)
    )
    return replace(problem, x=x, w=w, y=y)


def dropped_tap(problem):
    return replace(problem, w=problem.w.take(WIDTH, range(problem.w.shape[WIDTH] - 1)))


def wrong_border(problem):
    """The last column of the first operand counts as padding."""
    name = "y" if problem.operands[0] is problem.y else "x"
    tensor = getattr(problem, name)
    return replace(problem, **{name: tensor.take(WIDTH, range(tensor.shape[WIDTH] - 1))})


def dropped_split(problem):
    """Leaves out the last image of a weight gradient, or else the last channel of the sum."""
    if problem.direction is BACKWARD_WEIGHTS:
        kept = range(problem.batch - 1)
        return replace(problem, x=problem.x.take(ITEM, kept), y=problem.y.take(ITEM, kept))
    name, axis = ("y", ITEM) if problem.operands[0] is problem.y else ("x", CHANNEL)
    kept = range(problem.w.shape[axis] - 1)
    return replace(problem, w=problem.w.take(axis, kept), **{name: getattr(problem, name).take(CHANNEL, kept)})
