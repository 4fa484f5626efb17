"""When to look up, measure or tune, and what to store."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from faltung import perfdb, settings
from faltung.finder import lookup
from faltung.finder.ranking import Ranking, applicable
from faltung.finder.search import DEFAULT_TUNING_SECONDS, Guard, Search
from faltung.plans import DeviceInfo
from faltung.problem import INT8, Problem
from faltung.reference.data import into_int8
from faltung.reference.trial import Trial
from faltung.runtime import Device
from faltung.solvers import Choice, Solver


@dataclass(frozen=True)
class Request:
    """What a caller asks of `find`. The settings may ask for more."""

    tune: bool = False
    seconds: float | None = None  # for tuning
    fresh: bool = False  # measure even if there is a record
    solver: Solver | None = None
    workspace_limit: int | None = None
    guard: Guard = field(default_factory=Guard)


def library_measures() -> bool:
    """Whether the settings ask that plain calls search."""
    now = settings.current()
    return now.find_enforce != "NONE" or now.find_mode not in (None, "FAST")


def stored_ranking(problem: Problem, device: DeviceInfo, request: Request) -> Ranking | None:
    """The user's record, if it is current and answers for every solver that may run."""
    ranking, record = Ranking(problem, stored=True), perfdb.own_record(device, perfdb.problem_key(problem))
    if record is None:
        return None
    allowed, _ = applicable(ranking, device, request.solver)
    solutions = lookup.recorded(record, "database", ranking, device, allowed)
    ranking.solutions = [s for s in solutions if s.origin == "database" and s.tuned >= request.tune]
    untimed = {entry.solver for entry in record.entries if entry.time_ms is None}
    for solver in (solver for solver in allowed if solver.name in untimed):
        ranking.skipped[solver.name] = Choice.best_guess(solver, problem, device).estimate_ms(problem, device)
    answered = {*(solution.solver.name for solution in ranking.solutions), *ranking.skipped, *ranking.refusals}
    return ranking if ranking.solutions and all(solver.name in answered for solver in allowed) else None


def starting_choices(problem: Problem, device: DeviceInfo, allowed: list[Solver]) -> list[Choice]:
    """For each solver, the configuration of the most trusted record, or else the best estimated."""
    choices: dict[Solver, Choice] = {}
    for origin, record in lookup.records_for(problem, device):
        for solution in lookup.recorded(record, origin, Ranking(problem), device, allowed):
            choices.setdefault(solution.solver, solution.choice)
    return [choices.get(solver) or Choice.best_guess(solver, problem, device) for solver in allowed]


def _record(ranking: Ranking, device: DeviceInfo, first_choices: list[Choice], full: bool) -> perfdb.Record:
    def entry(choice: Choice, tuned: bool = False, time_ms: float | None = None, nbytes: int = 0) -> perfdb.Entry:
        solver = choice.solver
        return perfdb.Entry(solver.name, solver.revision, dict(choice.config), choice.pinned, tuned, time_ms, nbytes)

    entries = [entry(s.choice, s.tuned, s.time_ms, s.workspace_bytes) for s in ranking.solutions]
    entries += [entry(choice) for choice in first_choices if choice.solver.name in ranking.skipped]
    return perfdb.Record(device.name, device.driver, perfdb.problem_key(ranking.problem), full, tuple(entries))


def measure(
    problem: Problem,
    device: Device,
    request: Request,
    trial: Callable[[], Trial] | None = None,
    keep: Callable[[perfdb.Record], bool] = lambda _: False,
) -> Ranking:
    """Measure, whatever is stored. `keep` gets the record, even that of a search which is interrupted."""
    now, ranking, info = settings.current(), Ranking(problem), device.info.limited(request.workspace_limit)
    allowed, is_all = applicable(ranking, info, request.solver)
    if not allowed:
        return ranking
    first_choices = starting_choices(problem, info, allowed)
    # The record serves all values of the scalars, and under the caller's, such as alpha 0, a wrong solver could pass.
    to_int8 = problem.result.dtype == INT8 and not problem.epilogue.scale
    tested = replace(problem, epilogue=problem.epilogue.with_plain_scalars(into_int8(problem) if to_int8 else 2.0))
    search = Search(ranking, trial() if trial and tested == problem else Trial(tested, device), info, request.guard)
    search.survey(first_choices)
    try:
        if request.tune:
            default = DEFAULT_TUNING_SECONDS if now.tuning_time_ms_max is None else now.tuning_time_ms_max / 1e3
            search.tune(default if request.seconds is None else request.seconds)
    finally:
        is_limited = info.workspace_limit < device.hardware.workspace_limit or info.wide_indices
        is_limited |= now.portable or now.debug_disable_wgmma
        if ranking.solutions and not is_limited:
            ranking.record = _record(ranking, info, first_choices, is_all)
            ranking.stored = keep(ranking.record)
    return ranking


def find(problem: Problem, device: Device, request: Request, trial: Callable[[], Trial] | None = None) -> Ranking:
    """The solvers in the order of their measured times. `trial` gives the test data, if they are needed."""
    now, info = settings.current(), device.info.limited(request.workspace_limit)
    enforce, database = now.find_enforce, perfdb.user_database()
    tune = (request.tune or enforce.startswith("SEARCH")) and enforce != "DB_CLEAN"
    fresh = request.fresh or now.find_mode == "NORMAL" or (tune and enforce.endswith("DB_UPDATE"))
    request = replace(request, tune=tune, fresh=fresh)
    if not problem.result.size or (now.find_mode == "FAST" and enforce == "NONE" and not (tune or fresh)):
        return lookup.immediate(problem, info, request.solver)
    if enforce == "DB_CLEAN":
        database.remove(info.name, perfdb.problem_key(problem))
        return measure(problem, device, request, trial)
    stored = None if fresh else stored_ranking(problem, info, request)
    return stored or measure(problem, device, request, trial, database.store)
