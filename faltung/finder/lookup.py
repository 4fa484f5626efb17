"""Choosing without measuring: from a record if one serves, and else from the solvers' estimates."""

from collections.abc import Iterator
from dataclasses import replace

from faltung import perfdb, settings
from faltung.finder.ranking import Ranking, Solution, applicable
from faltung.plans import DeviceInfo
from faltung.problem import Epilogue, Problem
from faltung.solvers import Choice, Config, Solver, all_solvers, workspace_refusal

# A layer that meets new image sizes keeps to the configurations that it has compiled, unless the estimate of another
# is better by these factors: the first while it has fewer than _FEW, and the second from then on.
_FEW, _WORTH_COMPILING, _WORTH_MORE = 3, 1.12, 1.9
_MAX_LAYERS = 4096


@settings.derived
def _in_use() -> dict[tuple[DeviceInfo, str], list[Choice]]:
    return {}


def _within_workspace(choice: Choice, ranking: Ranking, device: DeviceInfo) -> int | None:
    """The workspace in bytes, or None with a refusal in the ranking."""
    plan = choice.plan(ranking.problem, device)
    if refusal := workspace_refusal(plan, device):
        ranking.refusals[choice.solver.name] = [refusal]
        return None
    return plan.workspace_bytes


def records_for(problem: Problem, device: DeviceInfo) -> Iterator[tuple[str, perfdb.Record]]:
    """After the problem's own, those of the same convolution without its epilogue."""
    yield from perfdb.look_up(device, perfdb.problem_key(problem))
    if problem.epilogue.parts:
        plain = perfdb.look_up(device, perfdb.problem_key(replace(problem, epilogue=Epilogue())))
        yield from (("neighbour" if origin == "neighbour" else "hint", record) for origin, record in plain)


def recorded(
    record: perfdb.Record, origin: str, ranking: Ranking, device: DeviceInfo, allowed: list[Solver]
) -> Iterator[Solution]:
    """The record's entries that may run now. A configuration counts only if the solver declares it for the problem."""
    by_name, problem = {solver.name: solver for solver in allowed}, ranking.problem
    for entry in record.entries:
        solver, config = by_name.get(entry.solver), Config(**entry.config)
        if solver is None or entry.time_ms is None or config not in solver.space_for(problem.canonical, device):
            continue
        choice = Choice(solver, config, entry.pinned and origin != "neighbour")
        if (workspace_bytes := _within_workspace(choice, ranking, device)) is not None:
            source = "hint" if origin == "database" and entry.revision != solver.revision else origin
            yield Solution(choice, entry.time_ms, workspace_bytes, source, tuned=entry.tuned)


def _estimated(ranking: Ranking, device: DeviceInfo, allowed: list[Solver]) -> Iterator[Solution]:
    problem = ranking.problem.canonical

    def estimate_ms(choice: Choice) -> float:
        return choice.estimate_ms(problem, device)

    if len(_in_use()) > _MAX_LAYERS:
        _in_use().clear()
    used = _in_use().setdefault((device, perfdb.layer_of(perfdb.problem_key(ranking.problem))), [])
    choices = [Choice.best_guess(solver, problem, device) for solver in allowed]
    choices.sort(key=lambda c: (c.solver.is_last_resort, c.solver.compiles_each_size and len(used) > 1, estimate_ms(c)))
    reusable = [c for c in used if c.solver in allowed and not c.solver.compiles_each_size]
    known = [c for c in reusable if c.config in c.solver.space_for(problem, device)]
    if known:
        closest = min(known, key=estimate_ms)
        if estimate_ms(closest) < estimate_ms(choices[0]) * (_WORTH_COMPILING if len(used) < _FEW else _WORTH_MORE):
            choices = [closest, *(choice for choice in choices if choice.solver is not closest.solver)]
    is_first = True
    for choice in choices:
        if (workspace_bytes := _within_workspace(choice, ranking, device)) is not None:
            if is_first and choice not in reusable and not choice.solver.is_last_resort:
                used.append(choice)
            is_first = False
            yield Solution(choice, estimate_ms(choice), workspace_bytes, "estimate")


def candidates(ranking: Ranking, device: DeviceInfo, only: Solver | None = None) -> Iterator[Solution]:
    """One solution for each solver that may run, in the order of trying them. The ranking collects the refusals."""
    if not ranking.problem.result.size:  # nothing is launched
        yield Solution(Choice(only or all_solvers()[-1], Config()), 0.0, 0, "estimate")
        return
    allowed, _ = applicable(ranking, device, only)
    for origin, record in records_for(ranking.problem, device):
        names = {entry.solver for entry in record.entries}
        if record.full or names.issuperset(solver.name for solver in allowed):
            for solution in recorded(record, origin, ranking, device, allowed):
                allowed.remove(solution.solver)
                yield solution
    if allowed and settings.current().debug_conv_immed_fallback:
        yield from _estimated(ranking, device, allowed)
    elif allowed:
        switch = settings.spelling("debug_conv_immed_fallback")
        ranking.failures |= {solver.name: f"it has no record, and {switch} forbids a guess" for solver in allowed}


def immediate(problem: Problem, device: DeviceInfo, only: Solver | None = None) -> Ranking:
    ranking = Ranking(problem)
    ranking.solutions = list(candidates(ranking, device, only))
    return ranking
