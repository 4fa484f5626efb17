"""What the comparison with PyTorch's layers does not show of a CPU: python -m benchmarks.cpu --help"""

import copy
import functools
import multiprocessing
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

import click
import numpy as np
import torch

import faltung.torch
from benchmarks import contest
from benchmarks.compare import CPU_BATCH, WORKLOADS, label, read_workload
from faltung import finder
from faltung.driver.commands import parse
from faltung.problem import FLOAT32, INT8, Problem
from faltung.problem.command import driver_command
from faltung.reference.data import sample_inputs
from faltung.runtime import Executable, get_device

Run = Callable[..., object]
_MOST_BYTES = 2**31
_every = click.option("--every", default=1, help="Take only every so many problems.")


def _problems(as_float32: bool) -> list[Problem]:
    return [p for path in sorted(WORKLOADS.glob("*.txt")) for p in read_workload(path, 7, CPU_BATCH, as_float32)]


def _call(problem: Problem) -> Run:
    return contest.library_call(problem, sample_inputs(problem), planned=False)


def _report(title: str, pairs: Iterable[tuple[str, Run, Run]]) -> None:
    """The first run's time over the second's."""
    ratios = []
    for name, run, other in pairs:
        first, second = contest.host_times({"first": run, "second": other}).values()
        ratios.append(first / second)
        click.echo(f"{name:58} {first:9.3f} ms beside {second:9.3f}: {ratios[-1]:.2f}")
    click.echo(f"{title}: {statistics.geometric_mean(ratios):.2f} times the time, and at worst {max(ratios):.2f}\n")


@click.group(chain=True)
def main() -> None:
    """Name any of the commands. All time whole, untuned calls."""
    click.get_current_context().with_resource(contest.without_records())


@main.command()
@_every
def types(every: int) -> None:
    """The workloads in their own types, beside our float32."""
    pairs = [(own, wide) for own, wide in zip(_problems(False), _problems(True), strict=True) if own.dtype != FLOAT32]
    for title, chosen in (
        ("16-bit", [pair for pair in pairs if pair[0].dtype != INT8][::every]),
        ("int8", [pair for pair in pairs if pair[0].dtype == INT8]),
    ):
        _report(title, ((label(own), _call(own), _call(wide)) for own, wide in chosen))


@main.command()
@_every
def runtimes(every: int) -> None:
    """The workloads on PoCL, beside the default device."""
    calls = ((label(problem), _call(problem)) for problem in _problems(True)[::every])
    _report("PoCL", ((name, functools.partial(run, device="Portable"), run) for name, run in calls))


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _excess_mib(command: str) -> float:
    (problem,), device = parse(command.split()).problems.values(), get_device()
    plan, run = finder.immediate(problem, device.info).best.choice.plan(problem, device.info), _call(problem)
    faltung.conv(np.ones((1, 1, 4, 4), "f4"), np.ones((1, 1, 1, 1), "f4"))
    Executable(device, plan)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _status_mib("VmRSS")
    run()
    stated = problem.result.nbytes + plan.workspace_bytes
    return _status_mib("VmHWM") - before - stated / 2**20


@main.command()
@_every
def memory(every: int) -> None:
    """A first call's peak beyond its result and its workspace, on Linux, each in a new process that has compiled."""
    problems = _problems(True)[::every]
    for factor in 1, 10:
        commands = [
            re.sub(r"-n \d+", f"-n {factor * problem.batch}", driver_command(problem))
            for problem in problems
            if factor * problem.nbytes < _MOST_BYTES
        ]
        with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
            most = max(pool.imap(_excess_mib, commands))
        click.echo(f"{len(commands)} problems at {factor} times the batch: at most {most:.1f} MiB")


@main.command()
def inference() -> None:
    """timm's resnet50 in float32, on our layers beside PyTorch's."""
    import timm  # slow to import, and the measuring processes do without

    theirs = timm.create_model("resnet50").eval()
    faltung.torch.accelerate(ours := copy.deepcopy(theirs))
    inputs = [torch.randn(batch, 3, 224, 224) for batch in (1, 16)]
    with torch.inference_mode():
        pairs = ((f"batch {len(x)}", functools.partial(ours, x), functools.partial(theirs, x)) for x in inputs)
        _report("resnet50", pairs)


if __name__ == "__main__":
    main()
