"""Time Faltung beside PyTorch on workload files: python -m benchmarks.compare --help"""

import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from faltung import FaltungError, finder
from faltung.api.journal import Journal
from faltung.driver import logs
from faltung.problem import FLOAT32, INT8, Epilogue, Problem
from faltung.problem.command import driver_command, layout_name, problem_from_flags
from faltung.runtime import get_device

WORKLOADS = Path(__file__).with_name("workloads")
CPU_BATCH = 4
Row = dict[str, Any]


def read_workload(path: Path, directions: int, max_batch: int | None, as_float32: bool) -> list[Problem]:
    """int8 lines write saturated int8 with a per-channel scale, as a quantised network does."""
    problems = []
    with path.open(encoding="utf-8") as file:
        for line in logs.read_files([file]):
            if line.command is None:
                raise click.ClickException(f"{line.place}: {line.error or 'not a convolution'}")
            flags = dict(line.command.flags)
            flags["batchsize"] = min(flags["batchsize"], max_batch or flags["batchsize"])
            for given in (p for p in line.command.problems.values() if p.direction.value & directions):
                dtype = FLOAT32 if as_float32 else given.dtype
                problem = problem_from_flags(dtype, given.direction, flags | {"result_type": dtype.name})
                scaled = Epilogue(scale=problem.per_channel("scale", FLOAT32))
                problems.append(replace(problem, epilogue=scaled) if dtype == INT8 else problem)
    return problems


def label(problem: Problem) -> str:
    def sizes(values: tuple[int, ...]) -> str:
        return "x".join(map(str, values[3 - problem.rank :]))

    (n, c, *_), k = problem.plain_shape(problem.x), problem.plain_shape(problem.y)[1]
    extras = {"g": problem.groups, "s": max(problem.stride), "d": max(problem.dilation)}
    words = [
        problem.direction,
        problem.dtype,
        layout_name(problem, problem.x),
        f"n{n} c{c} {sizes(problem.x.spatial)} k{k}",
    ]
    words += [f"f{sizes(problem.filter_size)}", *(f"{name}{value}" for name, value in extras.items() if value > 1)]
    return " ".join(map(str, words)) + " transposed" * problem.transposed


def _mean_ratio(rows: list[Row], above: str, below: str) -> float | None:
    ratios = [row[above] / row[below] for row in rows if above in row and below in row]
    return statistics.geometric_mean(ratios) if ratios and len(ratios) == len(rows) else None


def _figures(rows: list[Row]) -> Row:
    best = "tuned_ms" if "tuned_ms" in rows[0] else "untuned_ms"
    return {
        "tuned": _mean_ratio(rows, "peer_ms", "tuned_ms"),
        "untuned": _mean_ratio(rows, "peer_ms", "untuned_ms"),
        "share of floor": _mean_ratio(rows, "floor_ms", best),
    }


def summarise(rows: list[Row]) -> list[Row]:
    """Per class, geometric means of the peer's time over ours. Last, their mean over the floating-point classes."""
    classes = []
    for name in dict.fromkeys(row["class"] for row in rows):
        members = [row for row in rows if row["class"] == name]
        best = "tuned_ms" if "tuned_ms" in members[0] else "untuned_ms"
        forward = _mean_ratio([row for row in members if row["label"].startswith("fwd")], "peer_ms", best)
        worst = min(_mean_ratio([row], "peer_ms", best) or 0 for row in members)
        classes.append(
            {"class": name, "problems": len(members), **_figures(members), "forward": forward, "worst": worst}
        )
    floating = [row for row in classes if row["class"] != "int8"]
    means = {
        key: statistics.geometric_mean(row[key] for row in floating)
        for key in ("tuned", "untuned", "share of floor")
        if len(floating) > 1 and all(row[key] for row in floating)
    }
    return classes + [{"class": f"all {len(floating)} floating-point", **means}] * bool(means)


def _line(row: Row) -> str:
    if "fault" in row:
        return f"{row['label']:58} FAILED: {row['fault']}"
    times = (f"{side} {1e3 * row[f'{side}_ms']:7.1f}" for side in ("peer", "tuned", "untuned") if f"{side}_ms" in row)
    figures = _figures([row])
    ratios = (
        f"{name} {value:.2f}"
        for name, value in (("ratio", figures["tuned"] or figures["untuned"]), ("floor", figures["share of floor"]))
        if value
    )
    choice = row.get("tuned_choice") or row["untuned_choice"]
    return f"{row['label']:58} {'  '.join(times)} us  {'  '.join(ratios)}  {choice}"


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--side", "sides", multiple=True, type=click.Choice(["tuned", "untuned"]), default=("tuned", "untuned"))
@click.option("-F", "directions", type=click.IntRange(1, 7), default=7, help="1 forward + 2 data + 4 weights.")
@click.option("--seconds", type=float, help="For tuning one problem.")
@click.option("--max-batch", type=click.IntRange(1), help=f"Cap the batch. On a CPU the default is {CPU_BATCH}.")
@click.option("--own-types", is_flag=True, help="On a CPU, keep each line's type instead of using fp32.")
@click.option("--peer/--no-peer", "with_peer", default=True, help="Time PyTorch.")
@click.option("--peer-kernels/--no-peer-kernels", default=True, help="On a GPU, record the names of its kernels.")
@click.option("--budget", type=float, help="Start no further problem after this many seconds.")
@click.option(
    "--state", type=click.Path(dir_okay=False, path_type=Path), help="Keep results here, and resume from them."
)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write all figures here.")
def main(files: tuple[Path, ...], budget: float | None, state: Path | None, json_path: Path | None, **how: Any) -> None:
    """Each of FILES is one class; the default is all of benchmarks/workloads. Every timed result is verified."""
    from benchmarks import contest, peer  # PyTorch is slow to import, and the compiling processes do without

    device = get_device()
    is_cpu, sides = device.hardware.is_cpu, list(how["sides"])
    reading = (how["directions"], how["max_batch"] or (CPU_BATCH if is_cpu else None), is_cpu and not how["own_types"])
    work = {
        f"{path.stem}: {driver_command(problem)}": problem
        for path in files or sorted(WORKLOADS.glob("*.txt"))
        for problem in read_workload(path, *reading)
    }
    heading = {
        "device": device.hardware.name,
        "driver": device.hardware.driver,
        "peer": peer.describe(),
        "sides": sides,
    }
    journal = Journal(state, heading, budget)
    click.echo(f"{heading['device']}, beside {heading['peer']}")
    waiting = [key for key in work if key not in journal.rows or "fault" in journal.rows[key]]
    ready = finder.compiled_ahead(
        [work[key] for key in waiting], device, tune="tuned" in sides, immediate="tuned" not in sides
    )
    for key, problem in zip(waiting, ready, strict=True):
        if journal.seconds_left <= 0:
            break
        name, command = key.split(": ")
        row = {"class": name, "label": label(problem), "command": command}
        try:
            row |= contest.contest(
                problem, device, sides, how["seconds"], how["with_peer"], planned=name == "batch-one"
            )
        except FaltungError as error:
            row["fault"] = str(error)
        journal.add(key, row)
        click.echo(_line(row))

    done = [key for key in work if key in journal.rows and "fault" not in journal.rows[key]]
    # Last, since the profiler slows later launches.
    for key in done if how["peer_kernels"] and how["with_peer"] and not is_cpu else ():
        if "peer_kernels" not in journal.rows[key] and journal.seconds_left > 0:
            names = peer.kernel_names(peer.call(work[key], {}, "cuda"))
            journal.add(key, journal.rows[key] | {"peer_kernels": names})
    rows = [journal.rows[key] for key in done]
    click.echo("\n" + tabulate(summarise(rows), headers="keys", floatfmt=".2f"))
    if json_path:
        json_path.write_text(json.dumps({**heading, "classes": summarise(rows), "problems": rows}, indent=1) + "\n")
    if len(done) < len(work):
        sys.exit(
            f"{len(work) - len(done)} of {len(work)} problems failed or were not reached, and are not in the figures."
        )


if __name__ == "__main__":
    main()
