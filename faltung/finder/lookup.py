"""Choosing without measuring: from a record if one serves, and else from the solvers' estimates."""

from collections.abc import Iterator
from dataclasses import replace

from faltung import perfdb, settings
from faltung.finder.ranking import Ranking, Solution, applicable
from faltung.plans import DeviceInfo
from faltung.problem import Epilogue, Problem
from faltung.solvers import Choice, Config, Solver, all_solvers, workspace_refusal

# A layer that meets new image sizes keeps to the configurations and tiles that it has compiled, unless the estimate of
# another is better by these factors: the first while it has fewer than _FEW, and the second from then on.
_FEW, _WORTH_COMPILING, _WORTH_MORE = 3, 1.12, 1.9
_MAX_LAYERS = 4096


@settings.derived
def _in_use() -> dict[tuple[DeviceInfo, str], list[Choice]]:
    return {}


class _Layer:
    """What this process has chosen without a record for a problem's layer, at any batch and image size."""

    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        if len(_in_use()) > _MAX_LAYERS:
            _in_use().clear()
        self._problem, self._device = problem.canonical, device
        self._used = _in_use().setdefault((device, perfdb.layer_of(perfdb.problem_key(problem))), [])
        self._has_chosen = False

    def estimate_ms(self, choice: Choice) -> float:
        return choice.estimate_ms(self._problem, self._device)

    def avoids(self, solver: Solver) -> bool:
        sizes = {choice.tiled_like for choice in self._used} - {self._problem}
        return solver.compiles_each_size and len(sizes) >= _FEW - 1

    def familiar(self, best: Choice, allowed: list[Solver]) -> Choice:
        """A choice that is compiled already, if one is nearly as good as the best."""
        reusable = (c for c in self._used if c.solver in allowed and not c.solver.compiles_each_size)
        known = [c for c in reusable if c.config in c.solver.space_for(self._problem, self._device)]
        closest = min(known, key=self.estimate_ms, default=best)
        factor = _WORTH_COMPILING if len(self._used) < _FEW else _WORTH_MORE
        return closest if self.estimate_ms(closest) < factor * self.estimate_ms(best) else best

    def note(self, choice: Choice) -> None:
        """Only the first choice for a problem is likely to run."""
        used = replace(choice, tiled_like=choice.tiled_like or self._problem)
        if not self._has_chosen and used not in self._used and not choice.solver.is_last_resort:
            self._used.append(used)
        self._has_chosen = True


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


def _estimated(ranking: Ranking, device: DeviceInfo, allowed: list[Solver], layer: _Layer) -> Iterator[Solution]:
    choices = [Choice.best_guess(solver, ranking.problem, device) for solver in allowed]
    choices.sort(key=lambda c: (c.solver.is_last_resort, layer.avoids(c.solver), layer.estimate_ms(c)))
    first = layer.familiar(choices[0], allowed)
    for choice in [first, *(choice for choice in choices if choice.solver is not first.solver)]:
        if (workspace_bytes := _within_workspace(choice, ranking, device)) is not None:
            layer.note(choice)
            yield Solution(choice, layer.estimate_ms(choice), workspace_bytes, "estimate")


def _from_a_neighbour(
    solutions: Iterator[Solution], ranking: Ranking, device: DeviceInfo, layer: _Layer
) -> Iterator[Solution]:
    for solution in (solution for solution in solutions if not layer.avoids(solution.solver)):
        choice = layer.familiar(solution.choice, [solution.solver])
        if (workspace_bytes := _within_workspace(choice, ranking, device)) is not None:
            layer.note(choice)
            yield replace(solution, choice=choice, workspace_bytes=workspace_bytes)


def candidates(ranking: Ranking, device: DeviceInfo, only: Solver | None = None) -> Iterator[Solution]:
    """One solution for each solver that may run, in the order of trying them. The ranking collects the refusals."""
    if not ranking.problem.result.size:  # nothing is launched
        yield Solution(Choice(only or all_solvers()[-1], Config()), 0.0, 0, "estimate")
        return
    (allowed, _), layer = applicable(ranking, device, only), _Layer(ranking.problem, device)
    for origin, record in records_for(ranking.problem, device):
        names = {entry.solver for entry in record.entries}
        if record.full or names.issuperset(solver.name for solver in allowed):
            solutions = recorded(record, origin, ranking, device, allowed)
            for solution in (
                _from_a_neighbour(solutions, ranking, device, layer) if origin == "neighbour" else solutions
            ):
                allowed.remove(solution.solver)
                yield solution
    if allowed and settings.current().debug_conv_immed_fallback:
        yield from _estimated(ranking, device, allowed, layer)
    elif allowed:
        switch = settings.spelling("debug_conv_immed_fallback")
        ranking.failures |= {solver.name: f"it has no record, and {switch} forbids a guess" for solver in allowed}


def immediate(problem: Problem, device: DeviceInfo, only: Solver | None = None) -> Ranking:
    ranking = Ranking(problem)
    ranking.solutions = list(candidates(ranking, device, only))
    return ranking
