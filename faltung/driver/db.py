"""`faltung db`: the user's database."""

from pathlib import Path
from typing import TextIO

import click

from faltung import perfdb
from faltung.driver import tables
from faltung.errors import ArgumentError


@click.group()
def db() -> None:
    """The rankings that find and tune have stored."""


@db.command("list")
@tables.json_option
def list_records(as_json: bool) -> None:
    """Show each problem with its fastest solver."""
    rows = [
        {
            "device": record.device,
            "solver": best.solver,
            "time_ms": best.time_ms,
            "tuned": best.tuned,
            "problem": record.problem,
            "driver": record.driver,
        }
        for record in perfdb.all_records()
        for best in record.entries[:1]
    ]
    tables.print_rows(rows, as_json)
    if not as_json:
        click.echo(f"{len(rows)} records in {perfdb.user_database().path}")


@db.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
def export(file: Path) -> None:
    """Write every record to FILE, as lines of JSON. "-" is standard output."""
    records, database = perfdb.all_records(), perfdb.user_database().path
    if database and file.resolve() == database.resolve():
        raise ArgumentError(f"{file} is the database itself. Name another file.")
    with click.open_file(file, "w", encoding="utf-8", atomic=file.is_file() or not file.exists()) as stream:
        count = perfdb.write_export(records, stream)  # type: ignore[arg-type]
    click.echo(f"Exported {count} records.", err=True)


@db.command("import")
@click.argument("file", type=click.File(encoding="utf-8-sig", errors="replace"))
def import_records(file: TextIO) -> None:
    """Merge the records of FILE in: all of them, or none if one is invalid."""
    click.echo(f"Imported {perfdb.import_records(file, getattr(file, 'name', '-'))} records.")


@db.command()
@click.confirmation_option(prompt="Remove every stored ranking?")
def clear() -> None:
    """Remove every record."""
    click.echo(f"Removed {perfdb.clear()} records.")
