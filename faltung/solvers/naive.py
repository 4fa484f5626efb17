"""The reference's kernel as a solver of last resort, under MIOpen's names and ids."""

from faltung.plans import DeviceInfo, Plan
from faltung.problem import Direction, Problem
from faltung.reference.naive import naive_plan
from faltung.solvers.base import Family, Solver
from faltung.solvers.cost import roofline_ms
from faltung.solvers.requirements import equals
from faltung.solvers.space import Config


class Naive(Solver):
    """Takes every valid problem of its direction."""

    family = Family.DIRECT
    is_last_resort = True

    def __init__(self, direction: Direction, number: int) -> None:
        self.name, self.id = f"ConvDirectNaiveConv{str(direction).capitalize()}", number
        self.requires = (equals("direction", direction),)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        return naive_plan(problem, device)

    def estimate_ms(self, problem: Problem, device: DeviceInfo, config: Config) -> float:
        return roofline_ms(problem, device, efficiency=0.03)
