"""`faltung replay`: every distinct problem of some lists or logs."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click
from tqdm import tqdm

from faltung import finder
from faltung.api import runs
from faltung.api.journal import Journal
from faltung.driver import BAD_USAGE, FAILED, logs, tables
from faltung.driver.commands import Command
from faltung.driver.verdicts import explain
from faltung.errors import ArgumentError, FaltungError, OutOfMemoryError
from faltung.plans import DeviceInfo
from faltung.problem import Problem
from faltung.problem.command import driver_command
from faltung.runtime import Device, get_device
from faltung.runtime.parallel import starting_workers, worker_pool
from faltung.solvers import Solver

Outcome = dict[str, Any]
_WORTH_PROCESSES = 200  # problems in a dry run
_FILE_FLAGS = ("in_data", "weights", "dout_data", "in_bias", "dump_output", "verification_cache")
_COSTLIEST = 5
Work = dict[str, tuple[logs.Line, Command, Problem]]


def distinct_problems(lines: list[logs.Line]) -> Work:
    """By command, each problem with the first line that has it."""
    work: Work = {}
    for line in lines:
        for problem in line.command.problems.values() if line.command else ():
            work.setdefault(driver_command(problem), (line, line.command, problem))  # type: ignore[arg-type]
    return work


def _row(line: logs.Line, command: str, outcome: str, **more: Any) -> dict[str, Any]:
    empty = dict.fromkeys(("solver", "time_ms", "gflops", "error", "note"))
    return {"file": line.file, "line": line.number, "outcome": outcome, **empty, **more, "command": command}


def _wishes(command: Command) -> tuple[Solver | None, bool, list[str]]:
    """The solver asked for, whether in immediate mode, and notes on what is ignored."""
    notes = [f"--{flag} is ignored." for flag in _FILE_FLAGS if command.flags.get(flag)]
    try:
        return command.solver, command.is_immediate, notes
    except ArgumentError:
        return None, False, [*notes, f"Solver {command.flags['solution']} is not ours, so find chose."]


def _planned(device: DeviceInfo, command: Command, problem: Problem) -> Outcome:
    ranking, (solver, _, notes) = finder.Ranking(problem), _wishes(command)
    ranking.solutions += itertools.islice(finder.candidates(ranking, device, solver), 1)
    return {"outcome": "planned", "solver": ranking.best.solver.name, "note": " ".join(notes)}


def _run(device: Device, references: tuple[str, ...], command: Command, problem: Problem) -> Outcome:
    solver, immediate, notes = _wishes(command)
    request = finder.Request(tune=bool(command.flags["search"]), solver=solver)
    report = runs.run_problem(problem, device, runs.RunOptions(request, immediate, runs.ENOUGH, references))
    notes += [f"{name} {why}." for name, why in report.ranking.failures.items()] + explain(report)
    return {
        "outcome": "failed" if not report.passed else "verified" if references else "ran",
        "solver": report.ranking.best.solver.name,
        "time_ms": report.time_ms,
        "gflops": round(problem.flops / report.time_ms / 1e6) if report.time_ms else None,
        "error": max((min(verdict.rms_error, 1e308) for verdict in report.verdicts.values()), default=None),
        "note": " ".join(notes),
    }


def _outcome(step: Callable[[Command, Problem], Outcome], command: Command, problem: Problem) -> Outcome:
    try:
        return step(command, problem)
    except FaltungError as error:
        return {"outcome": "too large" if isinstance(error, OutOfMemoryError) else "failed", "note": str(error)}


def _replay(work: Work, journal: Journal, references: tuple[str, ...], dry_run: bool) -> None:
    device = get_device()
    waiting = [key for key in work if journal.rows.get(key, {}).get("outcome", "failed") == "failed"]
    commands, problems = [work[key][1] for key in waiting], [work[key][2] for key in waiting]
    planned = partial(_outcome, partial(_planned, device.info))
    if dry_run and len(waiting) >= _WORTH_PROCESSES:
        with starting_workers():
            outcomes = worker_pool().map(planned, commands, problems, chunksize=16)
    elif dry_run:
        outcomes = map(planned, commands, problems)
    else:
        ready = finder.compiled_ahead(problems, device)
        outcomes = map(partial(_outcome, partial(_run, device, references)), commands, ready)
    with tqdm(waiting, unit="problem", leave=False, disable=None) as progress:
        for key in progress:
            if journal.seconds_left <= 0:
                return
            journal.add(key, next(outcomes))


def _print_summary(rows: list[dict[str, Any]], counts: dict[str, int]) -> None:
    shown = [key for key in rows[0] if key not in ("file", "note") and any(row[key] is not None for row in rows)]
    tables.print_rows([{key: row[key] for key in shown} for row in rows if row["outcome"] != "other operation"])
    for row in (row for row in rows if row["note"]):
        click.echo(f"{row['file']}:{row['line']}: {row['outcome']}: {row['note']}")
    if timed := sorted((row for row in rows if row["time_ms"]), key=lambda row: -row["time_ms"]):
        total = sum(row["time_ms"] for row in timed)
        click.echo(f"\nThe costliest, of {total:.4g} ms for one run of each:")
        for row in timed[:_COSTLIEST]:
            click.echo(f"{row['time_ms'] / total:5.0%}  {row['time_ms']:.4g} ms  {row['command']}")
    click.echo("\n" + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


@click.command()
@logs.files_argument
@click.option("--dry-run", is_flag=True, help="Parse and plan only.")
@click.option("--batch", type=click.IntRange(1), help="Use this batch size in every convolution.")
@click.option(
    "--check",
    type=click.Choice(["sampled", "full", "none"]),
    default="sampled",
    show_default=True,
    help="Beside the device's reference, check some elements or all on the CPU's. Or verify nothing.",
)
@click.option("--budget", type=click.FloatRange(0), help="Start no further problem after this many seconds.")
@click.option(
    "--state", type=click.Path(dir_okay=False, path_type=Path), help="Keep results here, and resume from them."
)
@tables.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of a table.")
def replay(
    files: tuple[TextIO, ...],
    dry_run: bool,
    batch: int | None,
    check: str,
    budget: float | None,
    state: Path | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Find, run and verify each distinct command in FILES, which are lists or raw logs. "-" is standard input.

    A bad line is reported with its number, and the rest still run.
    """
    lines = logs.read_files(files, **({"batchsize": batch} if batch else {}))
    work, hardware = distinct_problems(lines), get_device().hardware
    references = () if check == "none" else runs.references(runs.SAMPLES if check == "sampled" else runs.HOST)
    heading = {"replay": "dry run" if dry_run else check, "device": hardware.name, "driver": hardware.driver}
    journal = Journal(state, heading, budget)
    with contextlib.suppress(KeyboardInterrupt):  # what is done is still reported
        _replay(work, journal, references, dry_run)

    rows = [_row(line, key, **journal.rows.get(key, {"outcome": "not reached"})) for key, (line, _, _) in work.items()]
    rows += [_row(x, x.text, "invalid" if x.error else "other operation", note=x.error) for x in lines if not x.command]
    order = {name: i for i, name in enumerate(dict.fromkeys(line.file for line in lines))}
    rows.sort(key=lambda row: (order[row["file"]], row["line"]))
    counts = dict(collections.Counter(row["outcome"] for row in rows))
    if as_json:
        tables.print_json({"device": hardware.name, "counts": counts, "rows": rows})
    elif as_csv:
        tables.print_csv(rows)
    else:
        _print_summary(rows, counts)
    sys.exit(
        FAILED if counts.keys() & {"failed", "too large", "not reached"} else BAD_USAGE if "invalid" in counts else 0
    )
