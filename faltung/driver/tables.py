"""Printing rows for people, as JSON or as CSV."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click
from tabulate import tabulate

Row = Mapping[str, Any]
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=1))


def print_rows(rows: Sequence[Row], as_json: bool = False) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        click.echo(tabulate(rows, headers="keys", floatfmt=".4g"))


def print_csv(rows: Sequence[Row]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([list(row) for row in rows[:1]])
    for row in rows:
        writer.writerow(f"'{v}" if isinstance(v, str) and v.startswith(tuple("=+-@\t\r")) else v for v in row.values())
