"""Draw the figures of a benchmark run: python -m benchmarks.chart RESULTS.json CHART.svg"""

import json
from pathlib import Path

import click
from matplotlib import pyplot, rcParams


@click.command()
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("chart", type=click.Path(dir_okay=False, path_type=Path))
def main(results: Path, chart: Path) -> None:
    """A bar for each class's geometric mean, and a dot for each problem."""
    run = json.loads(results.read_text())
    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 4.5), layout="constrained")
    classes = sorted((row for row in run["classes"] if "problems" in row), key=lambda row: row["tuned"])
    for y, row in enumerate(classes):
        ratios = [each["peer_ms"] / each["tuned_ms"] for each in run["problems"] if each["class"] == row["class"]]
        axes.barh(y, row["tuned"] - 1, left=1, color="#8fb8de")
        axes.plot(ratios, [y] * len(ratios), ".", color="#1d3557", markersize=4)
    axes.set_yticks(range(len(classes)), [f"{row['class']}  {row['tuned']:.2f}" for row in classes])
    axes.set_xscale("log")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16], ["0.25", "0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"Time of {run['peer']} over Faltung's, on one {run['device']}")
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
