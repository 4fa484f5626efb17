"""`faltung doctor`: what is installed, what works, and why the rest does not."""

import os
import platform
import sys
from dataclasses import asdict, fields
from importlib import metadata
from typing import Any

import click

from faltung import settings
from faltung.api import runs
from faltung.driver import FAILED, commands, tables
from faltung.errors import FaltungError
from faltung.runtime import get_device, list_devices
from faltung.runtime.discovery import no_device_message

_SELF_TEST = "convfp16 -n 2 -c 64 -H 12 -W 12 -k 64 -y 3 -x 3 -p 1 -q 1 -I NHWC -f NHWC -O NHWC"


def _examine(index: int) -> dict[str, Any]:
    findings: dict[str, Any] = {"self-test": "passed"}
    try:
        device = get_device(index)
        findings |= {f"fast path {name}": why or "works" for name, why in device.probes.items()}
        options = runs.RunOptions(immediate=True, iterations=0, references=(runs.DEVICE, runs.HOST))
        for stage, problem in commands.parse(_SELF_TEST.split()).problems.items():
            report = runs.run_problem(problem, device, options)
            if not report.passed:
                findings["self-test"] = f"failed in {stage} with {report.ranking.best.choice}"
    except FaltungError as error:
        findings["self-test"] = f"failed: {error}"
    return findings


def _variables() -> dict[str, str]:
    known = {settings.spelling(setting.name) for setting in fields(settings.Settings)}
    return {
        name: value + ("" if name in known else "  (no effect)")
        for name, value in sorted(os.environ.items())
        if name.startswith(("FALTUNG_", "MIOPEN_"))
    }


@click.command()
@tables.json_option
def doctor(as_json: bool) -> None:
    """Show the versions, paths and variables in force, and test each device and its fast paths."""
    now, listings = settings.current(), list_devices()
    versions = {name: metadata.version(name) for name in ("pyopencl", "numpy")}
    sections: dict[str, dict[str, Any]] = {
        "Versions": {"python": platform.python_version(), "machine": platform.machine(), **versions},
        "Paths": {"database": str(now.database_folder), "compiled kernels": str(now.cache_folder)},
        "Variables": _variables(),
    }
    devices = {f"Device {listing.index}": asdict(listing) | _examine(listing.index) for listing in listings}
    sections |= devices or {"Devices": {"none": no_device_message()}}
    if as_json:
        tables.print_json(sections)
    for title, entries in () if as_json else sections.items():
        click.echo(title + "".join(f"\n  {name}: {value}" for name, value in entries.items()))
    sys.exit(0 if devices and all(found["self-test"] == "passed" for found in devices.values()) else FAILED)
