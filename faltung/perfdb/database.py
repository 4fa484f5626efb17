"""The user's records, in SQLite. Nothing here fails a call: when the file cannot be used, memory stands in."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from faltung import log, settings
from faltung.perfdb.records import FORMAT, Record, layer_of, pixels_of

FILE_NAME = "records.sqlite"
_READ_SECONDS, _WRITE_SECONDS = 2.0, 60.0  # of waiting for other processes
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SCHEMA = (
    "CREATE TABLE records (device TEXT, problem TEXT, driver TEXT, layer TEXT, pixels REAL, record TEXT,"
    " PRIMARY KEY (device, problem, driver))",
    "CREATE INDEX neighbours ON records (device, layer, pixels)",
    f"PRAGMA user_version = {FORMAT}",
)
_NEIGHBOUR = "SELECT record FROM records WHERE device = ? AND layer = ? AND pixels {} ? ORDER BY pixels {} LIMIT 1"

T = TypeVar("T")


class _NewerFormatError(Exception):
    pass


def _has_tables(connection: sqlite3.Connection) -> bool:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise _NewerFormatError
    return version == FORMAT


def _parse(rows: Iterable[tuple[str]]) -> list[Record]:
    records = []
    for (text,) in rows:
        with contextlib.suppress(ValueError):  # a damaged row is a miss
            records.append(Record.from_json(text))
    return records


def _merge(connection: sqlite3.Connection, records: Iterable[Record]) -> bool:
    for record in records:
        key = (record.device, record.problem, record.driver)
        older = _parse(
            connection.execute("SELECT record FROM records WHERE (device, problem, driver) = (?, ?, ?)", key)
        )
        row = (
            *key,
            layer_of(record.problem),
            pixels_of(record.problem),
            record.merged_into(older[0] if older else None).to_json(),
        )
        connection.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", row)
    return True


class Database:
    """Each use opens the file anew, with SQLite's rollback journal, which needs no memory shared between hosts."""

    def __init__(self, folder: Path | None) -> None:
        self.path = folder and folder / FILE_NAME
        self._lock = threading.Lock()
        self._memory = sqlite3.connect(":memory:", check_same_thread=False)
        for statement in _SCHEMA:
            self._memory.execute(statement)

    def _in_file(self, work: Callable[[sqlite3.Connection], T], writes: bool, is_retry: bool = False) -> T | None:
        """One transaction. None if there is no file to read, or it cannot be used."""
        path, identity = self.path, None
        try:
            if path is None or not (writes or path.exists()):
                return None
            path.parent.mkdir(parents=True, exist_ok=True)
            timeout = _WRITE_SECONDS if writes else _READ_SECONDS
            opened = sqlite3.connect(path, timeout=timeout, isolation_level=None)
            with contextlib.closing(opened) as connection, connection:
                identity = path.stat().st_ino
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                if not _has_tables(connection):
                    if not writes:
                        return None
                    for statement in _SCHEMA:
                        connection.execute(statement)
                return work(connection)
        except _NewerFormatError:
            log.warn_once(f"{path} is from a newer release of Faltung. It is left as it is, and not used.")
        except (OSError, sqlite3.Error) as error:
            is_damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED
            if path and is_damaged and not is_retry:
                self._set_aside(path, identity, error)
                return self._in_file(work, writes, is_retry=True)
            log.warn_unwritable(path, error)
        return None

    @staticmethod
    def _set_aside(path: Path, identity: int | None, error: Exception) -> None:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        with contextlib.suppress(OSError):
            if path.stat().st_ino == identity:  # else another process has been quicker
                path.rename(aside)
                log.warn_once(f"{path} is damaged ({error}). It is now {aside.name}, and a new one takes its place.")
                Path(f"{path}-journal").rename(f"{aside}-journal")  # if there is one, it belongs to the old file

    def _select(self, *queries: tuple[str, tuple[object, ...]]) -> list[Record]:
        def work(connection: sqlite3.Connection) -> list[Record]:
            return _parse(row for query in queries for row in connection.execute(*query).fetchall())

        with self._lock:
            unsaved = work(self._memory)
        return unsaved + (self._in_file(work, writes=False) or [])

    def exact(self, device: str, problem: str) -> list[Record]:
        """The problem's records, one for each driver."""
        return self._select(("SELECT record FROM records WHERE device = ? AND problem = ?", (device, problem)))

    def neighbours(self, device: str, problem: str) -> list[Record]:
        """The same layer's records with the next fewer and the next more pixels."""
        values = (device, layer_of(problem), pixels_of(problem))
        return self._select((_NEIGHBOUR.format("<=", "DESC"), values), (_NEIGHBOUR.format(">=", "ASC"), values))

    def all(self) -> list[Record] | None:
        """The records of the file, or None if there is one that cannot be read."""
        query = "SELECT record FROM records ORDER BY device, problem, driver"
        records = self._in_file(lambda connection: _parse(connection.execute(query)), writes=False)
        return (
            [] if records is None and self.path and not (self.path.exists() and self.path.stat().st_size) else records
        )

    def store(self, *records: Record) -> bool:
        """Merge the records in, all or none. Returns whether they reached the file."""
        is_saved = bool(self._in_file(lambda connection: _merge(connection, records), writes=True))
        if not is_saved and not settings.current().debug_disable_find_db:
            with self._lock, self._memory:
                _merge(self._memory, records)
        settings.outdate_choices()
        return is_saved

    def remove(self, device: str | None = None, problem: str | None = None) -> int | None:
        """Remove one problem's records, or all. Returns how many left the file, or None if it cannot be used."""

        def work(connection: sqlite3.Connection) -> int:
            statement = "DELETE FROM records WHERE :device IS NULL OR (device, problem) = (:device, :problem)"
            return connection.execute(statement, {"device": device, "problem": problem}).rowcount

        with self._lock, self._memory:
            work(self._memory)
        count = self._in_file(work, writes=True)
        settings.outdate_choices()
        return count
