"""Choosing by measuring. A candidate is timed only after its result has passed against the device's reference."""

import math
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from faltung import log, settings
from faltung.errors import DeviceError
from faltung.finder.ranking import Ranking, Solution
from faltung.plans import DeviceInfo, Plan
from faltung.problem import Problem
from faltung.reference.trial import Trial, reference_plans
from faltung.runtime import Executable, precompile
from faltung.runtime.parallel import worker_count
from faltung.solvers import Choice, Solver, workspace_refusal

DEFAULT_TUNING_SECONDS = 15.0
_HOPELESS, _HOPELESS_MS = 5, 100.0  # a solver is skipped if its estimate is both this many times the best, and this
_CONTENDER = 1.8  # times the best: solvers that are tuned, and configurations that are timed with care
_PROMISING = 1.6  # times a solver's best estimate: configurations that tuning tries
_TIMING_MS, _MAX_CALLS, _ROUNDS = 4.0, 48, 3


def is_hopeless(estimate_ms: float, best_ms: float) -> bool:
    return estimate_ms > max(_HOPELESS * best_ms, _HOPELESS_MS)


def promising(solver: Solver, problem: Problem, device: DeviceInfo) -> dict[Choice, float]:
    """What tuning may try, in order, each with its estimate in parts of the first one's."""
    choices = [Choice(solver, config, pinned=True) for config in solver.configs(problem, device)]
    estimates = {choice: choice.estimate_ms(problem, device) for choice in choices}
    best_ms = estimates[choices[0]]
    return {choice: ms / best_ms for choice, ms in estimates.items() if ms <= _PROMISING * best_ms}


@dataclass(frozen=True)
class Guard:
    """For a search in a process that may die: it names each choice before running it, and avoids known culprits."""

    announce: Callable[[str], object] = lambda _: None
    culprits: Collection[str] = ()


class Search:
    """Fills a ranking with the best measured solution of each solver."""

    def __init__(self, ranking: Ranking, trial: Trial, device: DeviceInfo, guard: Guard) -> None:
        self._ranking, self._trial, self._device, self._guard = ranking, trial, device, guard
        self._problem = trial.problem.canonical
        self._tried: set[Choice] = set()

    @property
    def _best_ms(self) -> float:
        return self._ranking.solutions[0].time_ms if self._ranking.solutions else math.inf

    def _estimate_ms(self, choice: Choice) -> float:
        return choice.estimate_ms(self._problem, self._device)

    def _time_ms(self, executable: Executable) -> float:
        """One run tells a slow candidate. Others take the median of several rounds of back-to-back runs."""
        once = self._trial.time_ms(executable)
        if once > _CONTENDER * self._best_ms + 0.1 or once > 250 * _TIMING_MS:
            return once
        calls = min(math.ceil(_TIMING_MS / once), max(_MAX_CALLS // len(executable.plan.launches), 1))
        return statistics.median(self._trial.time_ms(executable, calls) for _ in range(_ROUNDS))

    def _measure(self, choice: Choice, plan: Plan) -> None:
        ranking, name = self._ranking, choice.solver.name
        self._guard.announce(str(choice))
        try:
            executable = Executable(self._trial.device, plan)
            self._trial.run(executable)
        except DeviceError as error:
            ranking.failures[name] = f"failed with {choice.config or 'its one configuration'}: {error}"
            return
        verdict = self._trial.against_device_reference()
        if not verdict.passed:
            ranking.failures[name] = (
                f"rejected: wrong result with {choice.config or 'its one configuration'}: {verdict}"
            )
            log.LOGGER.warning("%s is %s", name, ranking.failures[name])
            return
        solution = Solution(choice, self._time_ms(executable), plan.workspace_bytes, "measured", verdict)
        log.LOGGER.info("%s takes %.4g ms", choice, solution.time_ms)
        rivals = [solution, *(other for other in ranking.solutions if other.solver is choice.solver)]
        others = [other for other in ranking.solutions if other.solver is not choice.solver]
        ranking.solutions = sorted([*others, min(rivals, key=lambda s: s.time_ms)], key=lambda s: s.time_ms)

    def _try_all(self, choices: list[Choice], deadline: float = math.inf) -> None:
        ranking, plans = self._ranking, {}
        for choice in (choice for choice in choices if choice not in self._tried):
            plan = choice.plan(self._problem, self._device)
            if refusal := workspace_refusal(plan, self._device):
                ranking.refusals[choice.solver.name] = [refusal]
            else:
                plans[choice] = plan
        self._tried.update(choices)
        seconds = min(deadline - time.monotonic(), 600)
        fatal = precompile(
            self._trial.device,
            [*reference_plans(ranking.problem, self._trial.device.hardware), *plans.values()],
            seconds,
        )
        for choice, plan in plans.items():
            if time.monotonic() > deadline:
                break
            if plan in fatal or str(choice) in self._guard.culprits:
                ranking.failures[choice.solver.name] = f"crashed with {choice.config or 'its one configuration'}"
            else:
                self._measure(choice, plan)

    def survey(self, first_choices: list[Choice]) -> None:
        """Try one choice for each solver. Those that look hopeless wait, and run only if the others do badly."""
        estimates = {choice: self._estimate_ms(choice) for choice in first_choices}
        ordered = sorted(first_choices, key=estimates.__getitem__)
        self._try_all([choice for choice in ordered if not is_hopeless(estimates[choice], estimates[ordered[0]])])
        for choice in (choice for choice in ordered if choice not in self._tried):
            if is_hopeless(estimates[choice], self._best_ms):
                self._ranking.skipped[choice.solver.name] = estimates[choice]
            else:
                self._try_all([choice])

    def tune(self, seconds: float) -> None:
        """Try further configurations with their sizes compiled in, the most promising first, while time lasts."""
        deadline, ranking = time.monotonic() + seconds, self._ranking
        order = {  # each solver's best comes first, since compiling its sizes in may gain more than another tile
            choice: (place > 0, solution.time_ms * share)
            for solution in ranking.solutions
            if solution.time_ms <= _CONTENDER * self._best_ms
            for place, (choice, share) in enumerate(promising(solution.solver, self._problem, self._device).items())
            if choice not in self._tried
        }
        queue = sorted(order, key=order.__getitem__)[: settings.current().debug_tuning_iterations_max]
        batch = max(worker_count(), 4)
        while queue and time.monotonic() < deadline:
            self._try_all(queue[:batch], deadline)
            del queue[:batch]
        ranking.solutions = [replace(solution, tuned=True) for solution in ranking.solutions]
