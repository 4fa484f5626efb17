"""The performance database: the user's records, and those that are shipped."""

import math
from collections.abc import Iterable
from importlib import resources
from importlib.resources.abc import Traversable

from faltung import log, settings
from faltung.errors import ArgumentError, StorageError
from faltung.perfdb.database import Database
from faltung.perfdb.records import Entry, Record, layer_of, pixels_of, problem_key, read_export, write_export
from faltung.plans import DeviceInfo
from faltung.solvers import solver_named

__all__ = [
    "Entry",
    "Record",
    "all_records",
    "clear",
    "import_records",
    "layer_of",
    "look_up",
    "own_record",
    "problem_key",
    "user_database",
    "write_export",
]

_NEAR = 2.0  # a record serves problems with up to this many times more or fewer pixels


@settings.derived
def user_database() -> Database:
    now = settings.current()
    return Database(None if now.debug_disable_user_db or now.debug_disable_find_db else now.database_folder)


def _read_folder(files: Iterable[Traversable], layers: dict[str, list[Record]]) -> None:
    for file in files:
        try:
            for _, record in read_export(file.read_text(encoding="utf-8-sig").splitlines(), str(file)):
                layers.setdefault(layer_of(record.problem), []).append(record)
        except (OSError, UnicodeError, ArgumentError) as error:
            log.warn_once(f"Some shipped records are not used: {error}")


@settings.derived
def _shipped(name: str, features: frozenset[str]) -> dict[str, list[Record]]:
    """By layer. A file of ours is named for the vendor path that its devices have."""
    now, layers = settings.current(), dict[str, list[Record]]()
    if now.debug_disable_system_db or now.debug_disable_find_db:
        return layers
    if now.system_db_path:
        _read_folder(sorted(now.system_db_path.glob("*.jsonl")), layers)
        layers = {layer: [r for r in records if r.device == name] for layer, records in layers.items()}
    ours = (resources.files(__name__) / "shipped" / f"{feature}.jsonl" for feature in sorted(features))
    _read_folder((file for file in ours if file.is_file()), layers)
    return layers


def own_record(device: DeviceInfo, key: str) -> Record | None:
    """The user's record for exactly this problem, device and driver."""
    return next((record for record in user_database().exact(device.name, key) if record.driver == device.driver), None)


def look_up(device: DeviceInfo, key: str) -> Iterable[tuple[str, Record]]:
    """The records that bear on a problem, the most trusted first, each with a word for its origin."""
    users = sorted(user_database().exact(device.name, key), key=lambda record: record.driver != device.driver)
    yield from (("database" if record.driver == device.driver else "hint", record) for record in users)
    shipped = _shipped(device.name, device.features).get(layer_of(key), [])
    yield from (("shipped", record) for record in shipped if record.problem == key)

    def distance(record: Record) -> float:
        return abs(math.log((pixels_of(record.problem) + 1) / (pixels_of(key) + 1)))

    near = [record for record in user_database().neighbours(device.name, key) + shipped if record.problem != key]
    yield from (("neighbour", record) for record in sorted(near, key=distance) if distance(record) <= math.log(_NEAR))


def import_records(lines: Iterable[str], name: str) -> int:
    """Merge an export into the user's database, whole or not at all. Returns the number of records."""
    records = []
    for number, record in read_export(lines, name):
        for entry in record.entries:
            try:
                solver = solver_named(entry.solver)
            except ArgumentError as error:
                raise ArgumentError(f"{name}, line {number}: {error}") from None
            if entry.revision == solver.revision and not solver.declares(entry.config):
                raise ArgumentError(f"{name}, line {number}: {solver.name} has no configuration {entry.config}.")
        records.append(record)
    if not user_database().store(*records):
        raise _unusable()
    return len(records)


def _unusable() -> StorageError:
    return StorageError(f"The database, {user_database().path or 'which a setting has switched off'}, cannot be used.")


def all_records() -> list[Record]:
    if (records := user_database().all()) is None:
        raise _unusable()
    return records


def clear() -> int:
    """Remove every record, and return their number."""
    if (count := user_database().remove()) is None:
        raise _unusable()
    return count
