"""The outcome of choosing: solutions in order, and why the other solvers have none."""

from dataclasses import dataclass, field

from faltung.errors import NoSolverError
from faltung.perfdb import Record
from faltung.plans import DeviceInfo
from faltung.problem import Problem
from faltung.problem.command import driver_command
from faltung.reference.accuracy import Verdict
from faltung.solvers import Choice, Refusal, Solver, all_solvers, switched_off


@dataclass(frozen=True)
class Solution:
    """`origin` is "measured", "database", "hint", "shipped", "neighbour" or "estimate".

    Only the first two give the time of this problem on this device and driver.
    """

    choice: Choice
    time_ms: float
    workspace_bytes: int
    origin: str
    verdict: Verdict | None = None
    tuned: bool = False

    @property
    def solver(self) -> Solver:
        return self.choice.solver


@dataclass
class Ranking:
    """The fastest solution is first. The other fields are by the name of the solver."""

    problem: Problem
    solutions: list[Solution] = field(default_factory=list)
    refusals: dict[str, list[Refusal]] = field(default_factory=dict)  # it does not take the problem
    failures: dict[str, str] = field(default_factory=dict)  # it did not build, did not run, or was wrong
    skipped: dict[str, float] = field(default_factory=dict)  # too slow to try, with the estimate in ms
    record: Record | None = None  # of what was measured, unless a limit made that unfit to keep
    stored: bool = False  # in the user's database file

    @property
    def best(self) -> Solution:
        if not self.solutions:
            raise self.error()
        return self.solutions[0]

    def reasons(self) -> dict[str, str]:
        """Why a solver has no solution, or what went wrong with some of its configurations."""
        reasons = {name: "; ".join(map(str, refusals)) for name, refusals in self.refusals.items()}
        reasons |= {name: f"skipped: it would take about {ms:.3g} ms" for name, ms in self.skipped.items()}
        return reasons | self.failures

    def error(self) -> NoSolverError:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.reasons().items())
        return NoSolverError(f"No solver can run `{driver_command(self.problem)}`.{reasons}")


def applicable(ranking: Ranking, device: DeviceInfo, only: Solver | None) -> tuple[list[Solver], bool]:
    """The solvers that may run, and whether that is all that could. The ranking gets the refusals of the rest."""
    allowed, is_all = [], only is None
    for solver in [only] if only else all_solvers():
        refusals, switch = solver.refusals(ranking.problem, device), switched_off(solver)
        if refusals or switch:
            ranking.refusals[solver.name] = refusals + ([switch] if switch else [])
            is_all &= bool(refusals)
        else:
            allowed.append(solver)
    return allowed, is_all
