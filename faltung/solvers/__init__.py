"""One module an algorithm, and the registry. Solvers are pure: a problem, a device and a config give a plan."""

from faltung.solvers.base import Choice, Family, Solver, workspace_refusal
from faltung.solvers.registry import all_solvers, custom_solvers, register, solver_named, switched_off, unregister
from faltung.solvers.requirements import Refusal, at_most, equals, feature, one_of
from faltung.solvers.space import Config, Space

__all__ = [
    "Choice",
    "Config",
    "Family",
    "Refusal",
    "Solver",
    "Space",
    "all_solvers",
    "at_most",
    "custom_solvers",
    "equals",
    "feature",
    "one_of",
    "register",
    "solver_named",
    "switched_off",
    "unregister",
    "workspace_refusal",
]
