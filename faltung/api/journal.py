"""Long runs that stop when their time is up, and resume."""

import contextlib
import json
import math
import time
from pathlib import Path
from typing import Any

from faltung.errors import ArgumentError


class Journal:
    """The rows that are done, by key. With a path, each is a line of JSON there before the next is begun.

    `heading` says what kind of run this is. A file from another kind is refused, and never added to.
    """

    def __init__(self, path: Path | None, heading: dict[str, Any], seconds: float | None = None) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self._path, self._deadline = path, time.monotonic() + (math.inf if seconds is None else seconds)
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path and path.exists() else []
        if not lines:
            self._append(json.dumps(heading))
        elif lines[0] != json.dumps(heading):
            raise ArgumentError(f"{path} is not from a run like this one, {heading}. Name another file.")
        for line in lines[1:]:
            with contextlib.suppress(ValueError, TypeError):  # a line that a killed run left unfinished
                key, row = json.loads(line)
                self.rows[key] = dict(row)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def add(self, key: str, row: dict[str, Any]) -> None:
        self.rows[key] = row
        self._append("\n" + json.dumps([key, row]))

    def _append(self, text: str) -> None:
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text)
