"""One problem, timed on both sides in turn."""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import faltung
from benchmarks import peer
from faltung import finder, settings
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FLOAT32, INT8, Problem
from faltung.problem.dtypes import Array
from faltung.problem.tensor import CHANNEL
from faltung.reference.accuracy import Verdict, compare
from faltung.reference.trial import Trial
from faltung.runtime import Device, Executable, time_ms
from faltung.solvers import Choice

Timer = Callable[[], float]
_SETS, _ROUND_MS = 4, 3.0
_GPU_ROUNDS, _CPU_ROUNDS = 3, 5
_PAUSE_SECONDS = 0.02  # until the other side's threads have stopped spinning


def floor_ms(problem: Problem) -> float:
    """On an H100: the largest of arithmetic, memory traffic and one launch."""
    is_depthwise = problem.groups > 1 and problem.x.shape[CHANNEL] == 1
    teraflops = 67 if is_depthwise else {INT8: 2 * 790, FLOAT32: 790 / 6}.get(problem.dtype, 790)
    return max(problem.flops / teraflops / 1e9, problem.nbytes / 3e9, 0.0025)


@contextlib.contextmanager
def with_settings(**variables: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, variables):
        settings.reload()
        yield
    settings.reload()


without_records = functools.partial(with_settings, FALTUNG_DEBUG_DISABLE_FIND_DB="1")


def _require(*verdicts: Verdict) -> None:
    for verdict in verdicts:
        if not verdict.passed:
            raise faltung.FaltungError(f"A result is wrong: {verdict}")


def _medians(timers: dict[str, Timer], count: int) -> dict[str, float]:
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(count)]
    return {f"{name}_ms": statistics.median(times[name] for times in rounds) for name in timers}


def on_gpu(trial: Trial, choices: dict[str, Choice], with_peer: bool) -> dict[str, Any]:
    """Back-to-back runs of every launch, over rotating inputs and results."""
    problem, device, timers = trial.problem, trial.device, dict[str, Timer]()
    copies = ({name: device.copy(b, 0, b.size, []) for name, b in trial.buffers.items()} for _ in range(_SETS - 1))
    sets = [trial.buffers, *copies]
    count = 0

    def run(executable: Executable, i: int) -> None:
        executable(sets[i % _SETS])

    for name, choice in choices.items():
        executable = Executable(device, choice.plan(problem, device.info))
        trial.run(executable)
        _require(trial.against_device_reference(), trial.against_cpu_samples(8))
        once_ms = time_ms(device, functools.partial(run, executable), _SETS)
        count = count or _SETS * min(max(round(_ROUND_MS / once_ms / _SETS), 2), 32)
        timers[name] = functools.partial(time_ms, device, functools.partial(run, executable), count)
    if with_peer:
        timers["peer"] = peer.graph_timer([peer.call(problem, trial.inputs, "cuda") for _ in range(_SETS)], count)
    return _medians(timers, _GPU_ROUNDS) | {"floor_ms": floor_ms(problem)}


def library_call(problem: Problem, inputs: Mapping[str, Array], planned: bool) -> Callable[..., Any]:
    a, b = (peer.as_array(problem, tensor, inputs[tensor.buffer]) for tensor in problem.operands)
    options: dict[str, Any] = {
        name: getattr(problem, name)[3 - problem.rank :] for name in ("stride", "padding", "dilation")
    }
    options |= dict(groups=problem.groups, out_dtype=problem.result.dtype, alpha=inputs.get("scale"))
    if problem.transposed:
        options["output_padding"] = problem.output_padding[3 - problem.rank :]
    if problem.direction in (BACKWARD_DATA, BACKWARD_WEIGHTS):
        gradient = faltung.conv_backward_data if problem.direction is BACKWARD_DATA else faltung.conv_backward_weights
        return functools.partial(
            gradient, a, b, problem.plain_shape(problem.result), transposed=problem.transposed, **options
        )
    forward = faltung.conv_transpose if problem.transposed else faltung.conv
    if planned:
        return functools.partial(faltung.plan(a, b, operation=forward, **options), a)
    return functools.partial(forward, a, b, **options)


def _host_ms(run: Callable[[], object]) -> float:
    time.sleep(_PAUSE_SECONDS)
    run()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 10 * _ROUND_MS and len(times) < 200):
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def host_times(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Of calls that take turns."""
    return _medians({name: functools.partial(_host_ms, run) for name, run in runs.items()}, _CPU_ROUNDS)


def on_cpu(trial: Trial, names: list[str], with_peer: bool, planned: bool) -> dict[str, Any]:
    """Whole library calls on NumPy arrays, allocation included, and weight packing unless `planned`."""
    problem, expected = trial.problem, trial.device_reference()
    peer_run, times = peer.call(problem, trial.inputs, "cpu", planned) if with_peer else None, dict[str, float]()
    for name in sorted(names, reverse=True):  # the tuned figure comes last, with the peer's time beside it
        with without_records() if name == "untuned" else contextlib.nullcontext():
            run = library_call(problem, trial.inputs, planned)
            stored = expected.transpose(problem.result.order).reshape(-1)
            _require(compare(run(), peer.as_array(problem, problem.result, stored), trial.tolerance))
            times |= host_times({name: run} | ({"peer": peer_run} if peer_run else {}))
    return times


def contest(
    problem: Problem, device: Device, sides: list[str], seconds: float | None, with_peer: bool, planned: bool
) -> dict[str, Any]:
    """The times of our "tuned" and "untuned" choices, as `sides` asks, and of the peer. Ours are verified first."""
    trial, choices = Trial(problem, device), {}
    if "tuned" in sides:
        ranking = finder.find(problem, device, finder.Request(tune=True, seconds=seconds), lambda: trial)
        if ranking.failures:
            raise faltung.FaltungError(f"Find met a fault: {ranking.failures}")
        choices["tuned"] = ranking.best.choice
    if "untuned" in sides:
        with without_records():
            choices["untuned"] = finder.immediate(problem, device.info).best.choice
    times = on_cpu(trial, sides, with_peer, planned) if device.hardware.is_cpu else on_gpu(trial, choices, with_peer)
    return times | {f"{name}_choice": str(choice) for name, choice in choices.items()}
