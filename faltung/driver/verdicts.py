"""Verdicts in words."""

import numpy as np

from faltung.api import runs
from faltung.problem import BACKWARD_WEIGHTS, Problem
from faltung.problem.command import driver_command
from faltung.problem.describe import axis_letters
from faltung.reference.accuracy import Verdict


def verdict_line(reference: str, verdict: Verdict) -> str:
    """A failure gives the RMS error and its limit, or else the worst element's error in parts of its bound."""
    if verdict.passed:
        return f"Verifies OK on {reference} reference ({verdict.rms_error:g} < {verdict.rms_limit:g})"
    if verdict.rms_error <= verdict.rms_limit:
        return f"FAILED: {verdict.worst_share:g} > 1"
    return f"FAILED: {verdict.rms_error:g} > {verdict.rms_limit:g}"


def _coordinates(problem: Problem, index: tuple[int, ...]) -> str:
    group, item, channel, *spatial = index
    _, items, channels = problem.result.shape[:3]
    to_weights = problem.direction is BACKWARD_WEIGHTS
    leading = (group * items + item, channel) if to_weights else (item, group * channels + channel)
    letters = axis_letters(problem.rank).lower().replace("n", "k" if to_weights else "n")
    values = np.array([*leading, *spatial[3 - problem.rank :]])
    return ", ".join(f"{letter}={value}" for letter, value in zip(letters, values, strict=True))


def explain(report: runs.Report) -> list[str]:
    """For a failed verification: each reference's worst element, and the command that reproduces it."""
    problem, failed = report.trial.problem, {name: v for name, v in report.verdicts.items() if not v.passed}
    lines = [
        f"Worst element ({_coordinates(problem, v.worst_index)}): {v.worst_actual:.9g}, but the {name} reference has "
        f"{v.worst_expected:.9g}. That is {v.worst_share:.3g} times its bound."
        for name, v in failed.items()
    ]
    choice = report.ranking.best.choice
    rerun = f"FALTUNG_DEBUG_DRIVER_PRNG_SEED={runs.seed()} faltung {driver_command(problem)} -S {choice.solver.name}"
    return lines + [f"It ran {choice}. To reproduce: {rerun}"] * bool(failed)
