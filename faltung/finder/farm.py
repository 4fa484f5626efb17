"""Tuning many problems in other processes: one for each local GPU, or the workers of a Dask cluster.

Only this process writes the database. A worker that dies loses the one problem that it was on.
"""

import contextlib
import functools
import math
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import loky

from faltung import perfdb, settings, solvers
from faltung.errors import DeviceError, FaltungError
from faltung.finder.find import Request, measure, stored_ranking
from faltung.finder.search import Guard
from faltung.plans import DeviceInfo
from faltung.problem import Problem
from faltung.runtime import get_device, list_devices
from faltung.runtime.parallel import starting_workers

TUNED, KNOWN, UNSAVED, FAILED = "tuned", "tuned before", "not stored", "failed"
_MAX_CRASHES = 8  # for one problem
_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    status: str
    solver: str | None = None
    time_ms: float | None = None
    note: str = ""


@dataclass(frozen=True)
class _Task:
    problem: Problem
    seconds: float | None
    registry: tuple[solvers.Solver, ...]  # the caller's own solvers
    culprits: Collection[str] = ()
    diary: Path | None = None  # names the choice that is running


def _tune(task: _Task, index: int | None) -> tuple[perfdb.Record | None, str]:
    """In a worker: the record, and what went wrong."""
    for solver in task.registry:
        if solver.name not in (known.name for known in solvers.all_solvers()):
            solvers.register(solver)
    guard = Guard(task.diary.write_text, task.culprits) if task.diary else Guard()
    ranking = measure(task.problem, get_device(index), Request(tune=True, seconds=task.seconds, guard=guard))
    if not ranking.solutions:
        raise ranking.error()
    return ranking.record, " ".join(f"{name} {why}." for name, why in ranking.failures.items())


def _describe(index: int | None = None) -> DeviceInfo:
    return get_device(index).info


class _LocalWorker:
    """A process on one device. After a crash, a new one tries the problem again without the culprit."""

    def __init__(self, index: int, folder: Path) -> None:
        self._index, self._diary, self._is_closed = index, folder / str(index), False
        self._pool = loky.ProcessPoolExecutor(1)

    def __call__(self, task: _Task) -> tuple[perfdb.Record | None, str]:
        culprits: list[str] = []
        while len(culprits) < _MAX_CRASHES and not self._is_closed:
            self._diary.write_text("")
            attempt = replace(task, culprits=tuple(culprits), diary=self._diary)
            try:
                with starting_workers():
                    return self._pool.submit(_tune, attempt, self._index).result()  # type: ignore[no-any-return]
            except (loky.BrokenProcessPool, DeviceError) as error:  # a fault spoils a GPU's whole context
                if not self._diary.read_text() and isinstance(error, DeviceError):
                    raise
                culprits.append(self._diary.read_text())
                self._pool.shutdown(wait=False, kill_workers=True)
                self._pool = loky.ProcessPoolExecutor(1)
        raise DeviceError(f"The process that was tuning it died {len(culprits)} times.")

    def __enter__(self) -> "_LocalWorker":
        return self

    def __exit__(self, interruption: object, *_: object) -> None:
        self._is_closed = True
        self._pool.shutdown(wait=interruption is None, kill_workers=interruption is not None)


Submit = Callable[[_Task], "futures.Future[tuple[perfdb.Record | None, str]]"]
Lanes = list[tuple[DeviceInfo, Submit]]
"""Each lane runs one task at a time, on a device like the one described."""


@contextlib.contextmanager
def _local_lanes() -> Iterator[Lanes]:
    listings, default = list_devices(), get_device()
    gpus = [row.index for row in listings if row.kind == "GPU" and not settings.current().device]
    indices = gpus or [next(row.index for row in listings if get_device(row.index) is default)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        threads = stack.enter_context(futures.ThreadPoolExecutor(len(indices)))
        submit: Callable[..., Any] = threads.submit
        workers = [stack.enter_context(_LocalWorker(index, folder)) for index in indices]
        yield [(_describe(i), functools.partial(submit, worker)) for i, worker in zip(indices, workers, strict=True)]


@contextlib.contextmanager
def _cluster_lanes(address: str) -> Iterator[Lanes]:
    try:
        import distributed
    except ImportError:
        raise FaltungError("--scheduler needs Dask. Install it with: pip install 'faltung[cluster]'") from None
    with distributed.Client(address, timeout=_CONNECT_SECONDS) as client:
        client.wait_for_workers(1, timeout=_CONNECT_SECONDS)

        def submit(worker: str, task: _Task) -> "futures.Future[tuple[perfdb.Record | None, str]]":
            executor = client.get_executor(workers=[worker], allow_other_workers=True, pure=False)
            return executor.submit(_tune, task, None)  # type: ignore[no-any-return]

        yield [(device, functools.partial(submit, worker)) for worker, device in client.run(_describe).items()]


def _outcome(problem: Problem, job: "futures.Future[tuple[perfdb.Record | None, str]]") -> Outcome:
    if (error := job.exception()) is not None:
        return Outcome(problem, FAILED, note=str(error))
    record, note = job.result()
    if record is None:
        return Outcome(
            problem, UNSAVED, note="A workspace limit, FALTUNG_PORTABLE or 64-bit indices make it unfit to keep."
        )
    status = TUNED if perfdb.user_database().store(record) else UNSAVED
    return Outcome(problem, status, record.entries[0].solver, record.entries[0].time_ms, note)


def tune_all(
    problems: Sequence[Problem], seconds: float | None, fresh: bool, budget: float | None, scheduler: str | None
) -> Generator[Outcome, None, None]:
    """Tunes each problem once for each kind of device, and yields each outcome once it is stored."""
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    with _cluster_lanes(scheduler) if scheduler else _local_lanes() as idle:
        queues = {device: list(reversed(problems)) for device, _ in idle}
        running: dict[futures.Future[Any], tuple[Problem, tuple[DeviceInfo, Submit]]] = {}
        while idle or running:
            while idle:
                device, submit = lane = idle.pop()
                while queues[device] and time.monotonic() < deadline:
                    problem = queues[device].pop()
                    if not problem.result.size:
                        yield Outcome(problem, KNOWN, note="Its result is empty.")
                    elif not fresh and (known := stored_ranking(problem, device, Request(tune=True))):
                        yield Outcome(problem, KNOWN, known.best.solver.name, known.best.time_ms)
                    else:
                        running[submit(_Task(problem, seconds, solvers.custom_solvers()))] = problem, lane
                        break
            for job in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                problem, lane = running.pop(job)
                idle.append(lane)
                yield _outcome(problem, job)
