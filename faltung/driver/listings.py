"""`faltung devices` and `faltung solvers`."""

from dataclasses import asdict

import click

from faltung.driver import tables
from faltung.errors import DeviceError
from faltung.runtime.discovery import list_devices, no_device_message
from faltung.solvers import all_solvers, switched_off


@click.command()
@tables.json_option
def devices(as_json: bool) -> None:
    """List the OpenCL devices. The first is the default; FALTUNG_DEVICE takes an index or part of a name."""
    if not (listings := list_devices()):
        raise DeviceError(no_device_message())
    tables.print_rows([asdict(listing) for listing in listings], as_json)


@click.command()
@tables.json_option
def solvers(as_json: bool) -> None:
    """List the solvers, with the size of each one's tuning space and any setting that switches it off."""
    rows = [
        {
            "id": solver.id,
            "name": solver.name,
            "family": solver.family.name.lower(),
            "configurations": len(solver.space),
            "switched_off_by": refusal.subject if (refusal := switched_off(solver)) else None,
        }
        for solver in all_solvers()
    ]
    tables.print_rows(rows, as_json)
