"""Compiling for several problems at once, ahead of running them, so that every core has work."""

import itertools
from collections.abc import Iterator, Sequence

from faltung import settings
from faltung.errors import OutOfMemoryError
from faltung.finder import lookup
from faltung.finder.find import Request, starting_choices, stored_ranking
from faltung.finder.ranking import Ranking, applicable
from faltung.finder.search import is_hopeless, promising
from faltung.plans import DeviceInfo, Plan
from faltung.problem import Problem
from faltung.reference.trial import reference_plans, require_memory
from faltung.runtime import Device, precompile
from faltung.runtime.parallel import worker_count
from faltung.solvers import Choice


def _likely_choices(problem: Problem, device: DeviceInfo, tune: bool, immediate: bool) -> list[Choice]:
    if immediate:
        return [solution.choice for solution in itertools.islice(lookup.candidates(Ranking(problem), device), 1)]
    if stored := stored_ranking(problem, device, Request(tune=tune)):
        return [stored.best.choice]
    choices = starting_choices(problem, device, applicable(Ranking(problem), device, None)[0])
    estimates = {choice: choice.estimate_ms(problem, device) for choice in choices}
    hopeful = [choice for choice in choices if not is_hopeless(estimates[choice], min(estimates.values()))]
    most = min(settings.current().debug_tuning_iterations_max or worker_count(), worker_count())
    for choice in choices if tune else ():
        behind = estimates[choice] / min(estimates.values())
        hopeful += list(promising(choice.solver, problem, device))[: int(most / behind**3)]
    return hopeful


def _likely_plans(problem: Problem, device: Device, tune: bool, immediate: bool) -> list[Plan]:
    try:
        require_memory(problem, device)
    except OutOfMemoryError:
        return []
    choices = _likely_choices(problem, device.info, tune, immediate) if problem.result.size else []
    return [*reference_plans(problem, device.hardware), *(choice.plan(problem, device.info) for choice in choices)]


def compiled_ahead(
    problems: Sequence[Problem], device: Device, tune: bool = False, immediate: bool = False
) -> Iterator[Problem]:
    """The problems, each once the programs are compiled that finding and verifying it are likely to need."""
    immediate |= settings.current().find_mode == "FAST" and not tune
    for start in range(0, len(problems), worker_count()):
        batch = problems[start : start + worker_count()]
        precompile(device, [plan for problem in batch for plan in _likely_plans(problem, device, tune, immediate)])
        yield from batch
