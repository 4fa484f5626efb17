"""`faltung tune`: searching the configurations of whole lists and logs."""

import sys
from typing import Any, TextIO

import click
from tqdm import tqdm

from faltung.driver import BAD_USAGE, FAILED, logs, tables
from faltung.driver.replay import distinct_problems
from faltung.finder import farm
from faltung.problem.command import driver_command


@click.command()
@logs.files_argument
@click.option("--seconds", type=click.FloatRange(0), help="The time for each problem.  [default: 15]")
@click.option("--budget", type=click.FloatRange(0), help="Start no further problem after this many seconds.")
@click.option("--batch", type=click.IntRange(1), help="Use this batch size in every convolution.")
@click.option("--fresh", is_flag=True, help="Tune problems that are tuned already, too.")
@click.option("--scheduler", metavar="ADDRESS", help="Tune on the workers of this Dask scheduler.")
@tables.json_option
def tune(
    files: tuple[TextIO, ...],
    seconds: float | None,
    budget: float | None,
    batch: int | None,
    fresh: bool,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Tune each distinct command in FILES, on every local GPU, and store the results.

    Each result is stored as it arrives, and tuned problems are passed over, so a run that was stopped resumes.
    """
    lines = logs.read_files(files, **({"batchsize": batch} if batch else {}))
    problems = [problem for _, _, problem in distinct_problems(lines).values()]
    for line in (line for line in lines if line.error):
        click.echo(f"{line.place}: invalid: {line.error}", err=True)
    rows: list[dict[str, Any]] = []
    sys.warnoptions.append("ignore:resource_tracker")  # loky's, about tidying up after a worker that was ended
    outcomes = farm.tune_all(problems, seconds, fresh, budget, scheduler)
    try:
        for outcome in tqdm(outcomes, total=len(problems), unit="problem", leave=False, disable=None):
            row = {"outcome": outcome.status, "solver": outcome.solver, "time_ms": outcome.time_ms}
            rows.append(row | {"command": driver_command(outcome.problem), "note": outcome.note})
    except KeyboardInterrupt:
        outcomes.close()
    tables.print_rows(rows, as_json)
    done = sum(row["outcome"] in (farm.TUNED, farm.KNOWN) for row in rows)
    click.echo(f"{done} of {len(problems)} problems are tuned and stored.", err=as_json)
    sys.exit(FAILED if done < len(problems) else BAD_USAGE if any(line.error for line in lines) else 0)
