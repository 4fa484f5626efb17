"""`faltung find`: every solver on one command."""

import sys
from typing import Any

import click

from faltung import finder
from faltung.driver import FAILED, commands, tables
from faltung.problem.command import driver_command
from faltung.runtime import get_device


def _rows(ranking: finder.Ranking) -> list[dict[str, Any]]:
    return [
        {
            "solver": repr(solution.solver),
            "time_ms": solution.time_ms,
            "gflops": round(ranking.problem.flops / solution.time_ms / 1e6) if solution.time_ms else None,
            "workspace_bytes": solution.workspace_bytes,
            "error": solution.verdict.rms_error if solution.verdict else None,
            "worst_element": solution.verdict.worst_share if solution.verdict else None,
            "origin": solution.origin,
            "configuration": str(solution.choice).partition(" ")[2],
        }
        for solution in ranking.solutions
    ]


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="OPERATION FLAGS...")
@click.option("--fresh", is_flag=True, help="Measure even if the database has the ranking.")
@tables.json_option
def find(words: tuple[str, ...], fresh: bool, as_json: bool) -> None:
    """Verify and time every solver on a command such as `convfp16 -n 8 -c 64 ...`, and store the ranking.

    `error` is the normalised RMS error, and `worst_element` the most of its own bound that an element uses.
    The flag -s 1 tunes too.
    """
    fresh, as_json = fresh or "--fresh" in words, as_json or "--json" in words
    command = commands.parse([word for word in words if word not in ("--fresh", "--json")])
    request = finder.Request(tune=bool(command.flags["search"]), fresh=fresh, solver=command.solver)
    device, reports, passed = get_device(), [], True
    for problem in command.problems.values():
        ranking = finder.find(problem, device, request)
        passed &= bool(ranking.solutions) and not ranking.failures
        reports.append({"command": driver_command(problem), "solutions": _rows(ranking), "others": ranking.reasons()})
        if not as_json:
            click.echo(f"{driver_command(problem)}\non {device.hardware.name}\n")
            tables.print_rows(_rows(ranking))
            click.echo("".join(f"\n{name}: {reason}" for name, reason in ranking.reasons().items()) + "\n")
    if as_json:
        tables.print_json({"device": device.hardware.name, "problems": reports})
    sys.exit(0 if passed else FAILED)
