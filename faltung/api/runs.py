"""Running a problem on test data, as the driver does: choose, run, time and verify."""

import contextlib
import functools
import hashlib
import os
import random
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from faltung import finder, log, settings
from faltung.errors import ArgumentError
from faltung.problem import Problem
from faltung.problem.command import driver_command
from faltung.problem.dtypes import Array
from faltung.reference.accuracy import Verdict, compare
from faltung.reference.guards import stray_accesses
from faltung.reference.trial import Trial, require_memory
from faltung.runtime import Device, Executable

DEVICE, HOST, SAMPLES = "GPU", "CPU", "sampled CPU"
"""The references, as the driver names them. The first is the naive kernel on the device, whatever its kind."""


ENOUGH = -1
"""As a number of iterations: up to ten, and fewer where they would take long."""
_ENOUGH_MS = 200
_QUEUED_MS = 200  # Ctrl-C waits for the runs that are queued


@settings.derived
def seed() -> int:
    return settings.current().debug_driver_prng_seed or random.randrange(1, 2**31)


def references(host: str = HOST) -> tuple[str, ...]:
    """Both, unless the settings ask for one."""
    wanted = settings.current().driver_use_gpu_reference
    return (DEVICE, host) if wanted is None else (DEVICE,) if wanted else (HOST,)


@dataclass(frozen=True)
class RunOptions:
    request: finder.Request = field(default_factory=finder.Request)
    immediate: bool = False  # choose without measuring
    iterations: int = 10  # timed runs; with 0, none
    references: tuple[str, ...] = ()
    files: Mapping[str, Path] = field(default_factory=dict)  # raw contents, by the name of the buffer
    cache: Path | None = None  # a folder for the results of the host's reference
    guarded: bool = False  # run once more with guard bytes round every buffer


@dataclass(frozen=True)
class Report:
    ranking: finder.Ranking
    trial: Trial
    choosing_ms: float
    verdicts: dict[str, Verdict]
    faults: list[str]  # writes outside the result
    time_ms: float | None = None  # the mean of back-to-back runs
    fastest_ms: float | None = None  # of those and of single runs
    wall_ms: float | None = None  # of one call that is waited for

    @property
    def passed(self) -> bool:
        """A solver that find had to reject is reported there, and does not fail the one that ran."""
        return not self.faults and all(verdict.passed for verdict in self.verdicts.values())


def _read_inputs(problem: Problem, files: Mapping[str, Path]) -> dict[str, Array]:
    inputs = {}
    for tensor in (tensor for tensor in problem.inputs if tensor.buffer in files):
        path, needed = files[tensor.buffer], tensor.span.stop * tensor.dtype.itemsize
        if (size := path.stat().st_size) != needed:
            raise ArgumentError(
                f"{path} has {size} bytes, but {tensor.span.stop} elements of {tensor.dtype} take {needed}."
            )
        inputs[tensor.buffer] = np.fromfile(path, np.uint8).view(tensor.dtype)
    return inputs


def _cached_reference(trial: Trial, folder: Path) -> Array:
    """The file's name covers the whole problem and the inputs' contents, so an entry never serves another run."""
    digest = hashlib.sha256(driver_command(trial.problem).encode())
    for tensor in trial.problem.inputs:
        digest.update(trial.inputs[tensor.buffer].view(np.uint8).data)
    path = folder / f"conv_{trial.problem.direction}_{digest.hexdigest()[:32]}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        if (saved := np.load(path)).shape == trial.problem.result.shape:
            return saved  # type: ignore[no-any-return]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            np.save(Path(drafts, path.name), trial.cpu_reference)
            os.replace(Path(drafts, path.name), path)
    except OSError as error:
        log.warn_once(f"Cannot write to the verification cache: {error}")
    return trial.cpu_reference


def _verify(trial: Trial, reference: str, cache: Path | None) -> Verdict:
    if reference == HOST and cache:
        return compare(trial.result(), _cached_reference(trial, cache), trial.tolerance)
    checks = {
        DEVICE: trial.against_device_reference,
        HOST: trial.against_cpu_reference,
        SAMPLES: trial.against_cpu_samples,
    }
    return checks[reference]()


def run_problem(problem: Problem, device: Device, options: RunOptions) -> Report:
    log.configure()
    require_memory(problem, device, cpu_reference=HOST in options.references)
    inputs, info = _read_inputs(problem, options.files), device.info.limited(options.request.workspace_limit)
    on_test_data = functools.cache(lambda: Trial(problem, device, seed=seed()))
    start = time.perf_counter()
    if options.immediate:
        ranking = finder.immediate(problem, info, options.request.solver)
    else:  # never on a user's data: on zeros, a wrong solver would pass and be stored
        ranking = finder.find(problem, device, options.request, on_test_data)
    executable = Executable(device, ranking.best.choice.plan(problem, info))
    choosing_ms = 1e3 * (time.perf_counter() - start)

    trial = Trial(problem, device, inputs, seed()) if inputs else on_test_data()
    trial.run(executable)
    verdicts = {reference: _verify(trial, reference, options.cache) for reference in options.references}
    faults = stray_accesses(trial, executable) if options.guarded else []
    if not options.iterations:
        return Report(ranking, trial, choosing_ms, verdicts, faults)
    start = time.perf_counter()
    executable(trial.buffers, [])[0].wait()
    wall_ms = 1e3 * (time.perf_counter() - start)
    count = min(int(_ENOUGH_MS / wall_ms) + 1, 10) if options.iterations == ENOUGH else options.iterations
    most = int(_QUEUED_MS / wall_ms) + 1
    batches = (min(most, left) for left in range(count, 0, -most))
    time_ms = sum(size * trial.time_ms(executable, size) for size in batches) / count
    return Report(ranking, trial, choosing_ms, verdicts, faults, time_ms, min(time_ms, wall_ms), wall_ms)
