"""What the workloads do not show, on the default device: python -m benchmarks.costs --help"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable

import click
import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

import faltung
from faltung import finder, perfdb
from faltung.driver.commands import parse
from faltung.problem import Problem
from faltung.runtime import get_device

_LAST = "-I NHWC -f NHWC -O NHWC -F 1"
_THIN, _DENSE = f"-c 16 -H 270 -W 480 -k 16 -y 1 -x 1 {_LAST}", f"-n 128 -c 256 -H 14 -W 14 -k 256 -p 1 -q 1 {_LAST}"
_FUSIONS = (
    (f"convfp16 -n 1 {_THIN}", "-b 1 --activation silu"),
    (f"convfp16 -n 16 {_THIN}", "-b 1 --activation silu"),
    (f"convfp16 {_DENSE}", "-b 1 --activation relu"),
    (f"convfp16 {_DENSE}", "-b 1 --activation relu --residual_type float16"),
)
_SEARCHES = (
    "convfp16 -n 2 -c 1280 -H 52 -W 64 -k 1280 -p 1 -q 1 -F 1",
    "conv -n 24 -c 48 -H 75 -W 75 -k 40 -p 1 -q 1 -F 2",
    "convbfp16 -n 24 -c 40 -H 50 -W 50 -k 48 -p 1 -q 1 -F 4",
)
_FIRST_CALL = """
import time, numpy as np
x, w, start = np.ones((1, 128, 64, 64), "f2"), np.ones((128, 128, 3, 3), "f2"), time.perf_counter()
import faltung
faltung.conv(x, w, padding=1)
print(time.perf_counter() - start)
"""
_SIDE, _CALLS, _ROUNDS = 4096, 100, 25


def _problem(command: str) -> Problem:
    (problem,) = parse(command.split()).problems.values()
    return problem


@functools.cache
def _tuned_us(command: str) -> float:
    from benchmarks import contest  # PyTorch is slow to import, and the compiling processes do without

    times = contest.contest(_problem(command), get_device(), ["tuned"], None, with_peer=False, planned=False)
    return float(1e3 * times["tuned_ms"])


@click.group(chain=True)
def main() -> None:
    """Name any of the commands. Give FALTUNG_HOME an empty folder."""


@main.command()
def fusion() -> None:
    """Layers with an epilogue beside the plain ones, both tuned."""
    for plain, epilogue in _FUSIONS:
        without, fused = _tuned_us(plain), _tuned_us(f"{plain} {epilogue}")
        click.echo(f"{plain} {epilogue}: {fused:.2f} us beside {without:.2f}, or {fused / without:.2f} times")


@main.command()
def matmul() -> None:
    """A large bfloat16 product, tuned, beside cuBLAS."""
    import torch

    from benchmarks import peer

    a, *others = (torch.randn(_SIDE, _SIDE, device="cuda", dtype=torch.bfloat16) for _ in range(5))
    theirs = peer.graph_timer([functools.partial(torch.matmul, a, b) for b in others], 16)
    ours = _tuned_us(f"gemmbfp16 -m {_SIDE} -n {_SIDE} -k {_SIDE}")
    click.echo(f"matmul: {ours:.0f} us beside cuBLAS's {1e3 * statistics.median(theirs() for _ in range(3)):.0f}")


@main.command()
def calls() -> None:
    """The host's time for a repeated small call on device arrays, beyond that of a bare enqueue."""
    queue = get_device().queue
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
    x, w = (cl.array.to_device(queue, np.ones(shape, "f4"), pool) for shape in ((1, 8, 6, 6), (8, 8, 1, 1)))
    kernel = cl.Kernel(cl.Program(queue.context, "kernel void idle() {}").build(["-w"]), "idle")
    plan, y = faltung.plan(x, w), faltung.conv(x, w)
    runs: dict[str, Callable[[], object]] = {
        "a call": lambda: faltung.conv(x, w),
        "a plan's call": lambda: plan(x),
        "a plan's call with out": lambda: plan(x, out=y),
        "an enqueue": lambda: cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,)),
    }

    def host_us(run: Callable[[], object]) -> float:
        queue.finish()
        start = time.perf_counter()
        for _ in range(_CALLS):
            run()
        return 1e6 * (time.perf_counter() - start) / _CALLS

    rounds = [{name: host_us(run) for name, run in runs.items()} for _ in range(_ROUNDS)]
    for name in list(runs)[:-1]:
        click.echo(f"{name}: {statistics.median(us[name] - us['an enqueue'] for us in rounds):.1f} us")


@main.command()
def first_call() -> None:
    """From importing Faltung to a first result, in new processes: one with cold caches, and five with warm ones."""
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | dict.fromkeys(("FALTUNG_HOME", "FALTUNG_CUSTOM_CACHE_DIR", "CUDA_CACHE_PATH"), home)
        cold, *warm = (
            float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment)) for _ in range(6)
        )
    click.echo(f"first call: {cold:.2f} s cold, {statistics.median(warm):.2f} s warm")


@main.command()
def lookup() -> None:
    """Of a problem that has only neighbours, among 100,000 records."""
    from benchmarks import contest

    key = perfdb.problem_key(_problem("conv -c 7 -H 9 -F 1")).replace("-c 7 -H 9", "-c {} -H {}")
    info = get_device().info
    entries = (perfdb.Entry("naive", 1, {}, pinned=False, tuned=False, time_ms=1.0, workspace_bytes=0),)
    keys = (key.format(channels, height) for channels in range(1, 1001) for height in range(10, 210, 2))
    with tempfile.TemporaryDirectory() as folder, contest.with_settings(FALTUNG_USER_DB_PATH=folder):
        perfdb.user_database().store(*(perfdb.Record(info.name, info.driver, k, True, entries) for k in keys))
        times = timeit.repeat(lambda: list(perfdb.look_up(info, key.format(500, 101))), number=1, repeat=_CALLS)
        count = len(perfdb.all_records())
    click.echo(f"lookup among {count:,}: {1e3 * statistics.median(times):.2f} ms")


@main.command()
def search() -> None:
    """Find, and then default tuning, compiling included."""
    for command in _SEARCHES:
        start = time.perf_counter()
        for name, request in ("find", finder.Request()), ("with tuning", finder.Request(tune=True)):
            finder.find(_problem(command), get_device(), request)
            click.echo(f"{command}: {name} {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
