"""From a call's problem to something that runs it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from faltung import finder, log, solvers
from faltung.errors import BuildError
from faltung.plans import Plan
from faltung.problem import Problem
from faltung.problem.command import driver_command
from faltung.problem.describe import whole_number
from faltung.runtime import Device

T = TypeVar("T")


def search_request(options: Mapping[str, Any], **wishes: Any) -> finder.Request:
    solver, limit = options.get("solver"), options.get("workspace_limit")
    if solver is not None and not isinstance(solver, solvers.Solver):
        solver = solvers.solver_named(solver)
    limit = None if limit is None else whole_number("workspace_limit", limit, 0)
    return finder.Request(solver=solver, workspace_limit=limit, **wishes)


def choose(
    problem: Problem,
    device: Device,
    options: Mapping[str, Any],
    build: Callable[[Plan], T],
    keeps_weights: bool = False,
) -> tuple[finder.Solution, T]:
    """The first candidate that builds, and what was built of it."""
    log.configure()
    request = search_request(options)
    info = replace(device.info.limited(request.workspace_limit), keeps_weights=keeps_weights)
    if finder.library_measures():
        ranking = finder.find(problem, device, request)
        solutions = iter(ranking.solutions)
    else:
        ranking = finder.Ranking(problem)
        solutions = finder.candidates(ranking, info, request.solver)
    for solution in solutions:
        try:
            return solution, build(solution.choice.plan(problem, info))
        except BuildError as error:
            ranking.failures[solution.solver.name] = str(error)
            log.LOGGER.warning("%s is passed over. %s", solution.solver.name, error)
    raise ranking.error()


def log_call(problem: Problem, options: Mapping[str, Any], solution: finder.Solution) -> None:
    if log.CALLS.isEnabledFor(logging.INFO):
        log.CALLS.info("%s of %s with %s runs %s", problem.direction, problem.inputs, options, solution.choice)
    if log.COMMANDS.isEnabledFor(logging.INFO):
        log.COMMANDS.info("faltung %s -t 1 -S %s", driver_command(problem), solution.solver.name)
