"""The contract of a solver."""

import abc
import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace

from faltung.plans import DeviceInfo, Plan
from faltung.problem import Problem
from faltung.solvers.cost import roofline_ms
from faltung.solvers.requirements import Refusal, Requirement, float64_where_needed
from faltung.solvers.space import Config, Space


class Family(enum.IntEnum):
    """The algorithms, by MIOpen's numbers."""

    GEMM = 0
    DIRECT = 1
    WINOGRAD = 3
    IMPLICIT_GEMM = 5


class Solver(abc.ABC):
    """One algorithm. It is pure, and every method is given the canonical form of a problem that has a result."""

    name: str
    id: int = 0  # 0 until it is registered, for a solver that brings none
    family: Family = Family.DIRECT
    requires: tuple[Requirement, ...] = ()
    space: Space = Space()
    is_last_resort: bool = False  # chosen without measuring only if no other solver can run
    compiles_each_size: bool = False  # of the image, so that a layer which meets many turns to other solvers
    revision: int = 1  # raised when a change makes the stored times of this solver meaningless

    @abc.abstractmethod
    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        """The launches, in at most `device.workspace_limit` bytes of workspace if that can be done."""

    def space_for(self, problem: Problem, device: DeviceInfo) -> Space:
        """The part of the tuning space that can run this problem on this device."""
        return self.space

    def declares(self, config: Mapping[str, int]) -> bool:
        return Config(**config) in self.space

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        """A guess at the time, which orders the candidates of untuned calls and of tuning."""
        return roofline_ms(problem, device, efficiency=0.05)

    def configs(self, problem: Problem, device: DeviceInfo) -> list[Config]:
        """The configurations for a problem that is not refused, the most promising first."""
        plain = problem.canonical
        return sorted(self.space_for(plain, device), key=lambda config: self.estimate_ms(plain, device, config))

    def refusals(self, problem: Problem, device: DeviceInfo) -> list[Refusal]:
        """Every requirement that is not met."""
        checks = (float64_where_needed, *self.requires)
        unmet = [refusal for check in checks if (refusal := check(problem.canonical, device))]
        if not unmet and not self.space_for(problem.canonical, device):
            return [Refusal("device", "room for one of the solver's tiles", device.name)]
        return unmet

    def __repr__(self) -> str:
        return f"{self.id}/{self.name}"


@dataclass(frozen=True)
class Choice:
    """All that it takes to plan a problem. A pinned plan has its sizes compiled in."""

    solver: Solver
    config: Config
    pinned: bool = False
    tiled_like: Problem | None = None  # as in DeviceInfo

    @classmethod
    def best_guess(cls, solver: Solver, problem: Problem, device: DeviceInfo) -> "Choice":
        return cls(solver, solver.configs(problem, device)[0])

    def _on(self, device: DeviceInfo) -> DeviceInfo:
        return replace(device, tiled_like=self.tiled_like) if self.tiled_like else device

    def plan(self, problem: Problem, device: DeviceInfo) -> Plan:
        if not problem.result.size:
            return Plan(())
        plan = self.solver.plan(problem.canonical, self._on(device), self.config)
        return plan.pin() if self.pinned else plan

    def estimate_ms(self, problem: Problem, device: DeviceInfo) -> float:
        return self.solver.estimate_ms(problem.canonical, self._on(device), self.config)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.solver.name, str(self.config), "pinned" * self.pinned)))


def workspace_refusal(plan: Plan, device: DeviceInfo) -> Refusal | None:
    if plan.workspace_bytes <= device.workspace_limit:
        return None
    return Refusal("workspace limit", f"{plan.workspace_bytes} bytes", device.workspace_limit)
