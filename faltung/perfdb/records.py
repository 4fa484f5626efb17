"""What the performance database holds, and its form as text. docs/find.md describes the formats."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, TextIO

from faltung.errors import ArgumentError
from faltung.problem import Problem, Tensor
from faltung.problem.command import driver_command

FORMAT = 1
_ALIGNMENT_BYTES = 16  # kernels care about an offset only up to this
_IMAGE_SIZES = re.compile(r" (?:-n|--in_d|-H|-W) (\d{1,19})\b")
_KEY = re.compile(r"conv\w* [\w ,.+-]{1,2000}", re.ASCII)


def problem_key(problem: Problem) -> str:
    """The problem's command, less what cannot change the choice of a kernel: scalars, and whole vectors of offset."""

    def near_start(tensor: Tensor) -> Tensor:
        vector = _ALIGNMENT_BYTES // tensor.dtype.itemsize
        return replace(tensor, offset=tensor.offset - tensor.span.start // vector * vector)

    epilogue = problem.epilogue.viewed(near_start).with_plain_scalars()
    x, w, y = map(near_start, (problem.x, problem.w, problem.y))
    return driver_command(replace(problem, x=x, w=w, y=y, epilogue=epilogue))


def layer_of(key: str) -> str:
    """The key without the batch and the image size."""
    return _IMAGE_SIZES.sub("", key)


def pixels_of(key: str) -> float:
    return float(math.prod(map(int, _IMAGE_SIZES.findall(key)[:4])))


@dataclass(frozen=True)
class Entry:
    """The best verified configuration of one solver. Without a time, the solver was too slow to try."""

    solver: str
    revision: int
    config: dict[str, int]
    pinned: bool
    tuned: bool
    time_ms: float | None
    workspace_bytes: int


@dataclass(frozen=True)
class Record:
    """The ranking for one problem, fastest first. It is `full` if no setting kept a solver out of it."""

    device: str
    driver: str
    problem: str
    full: bool
    entries: tuple[Entry, ...]

    def merged_into(self, older: "Record | None") -> "Record":
        """Each solver's newer entry wins, unless it is untuned and the older one is tuned and current."""
        kept = {entry.solver: entry for entry in older.entries} if older else {}
        entries = {} if self.full else dict(kept)
        for entry in self.entries:
            old = kept.get(entry.solver)
            entries[entry.solver] = old if old and old.revision == entry.revision and old.tuned > entry.tuned else entry
        ranked = sorted(entries.values(), key=lambda entry: entry.time_ms or math.inf)
        return replace(self, full=self.full or bool(older and older.full), entries=tuple(ranked))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Record":
        """Raises ValueError for anything but a well-formed record."""
        try:
            fields = json.loads(text)
            record = cls(**{**fields, "entries": tuple(Entry(**entry) for entry in fields["entries"])})
        except (TypeError, KeyError, RecursionError) as error:
            raise ValueError(f"it does not have the fields of a record ({error})") from None
        _check_types(record, device=str, driver=str, problem=str, full=bool)
        if not _KEY.fullmatch(record.problem) or not (record.device + record.driver).isprintable():
            raise ValueError("its problem is not a driver command, or its device is not a name")
        for entry in record.entries:
            _check_types(entry, solver=str, revision=int, config=dict, pinned=bool, tuned=bool, workspace_bytes=int)
            if any(type(value) is not int for value in entry.config.values()):
                raise ValueError(f"the configuration {entry.config} holds more than whole numbers")
            if entry.time_ms is not None and not (type(entry.time_ms) in (int, float) and 0 < entry.time_ms < 1e12):
                raise ValueError(f"time_ms is {entry.time_ms!r}, not a positive number")
        return record


def _check_types(value: Any, **types: type) -> None:
    for name, kind in types.items():
        if type(getattr(value, name)) is not kind:
            raise ValueError(f"{name} is {getattr(value, name)!r}, not of type {kind.__name__}")


def write_export(records: Iterable[Record], file: TextIO) -> int:
    """A header line, then a line of JSON for each record. Returns their number."""
    file.write(json.dumps({"faltung_records": FORMAT}) + "\n")
    return sum(bool(file.write(record.to_json() + "\n")) for record in records)


def read_export(lines: Iterable[str], name: str) -> Iterator[tuple[int, Record]]:
    """Each record with its line number. Exports may be joined end to end."""
    has_header = False
    for number, line in enumerate(lines, start=1):
        try:
            if header := re.fullmatch(r'\s*\{\s*"faltung_records"\s*:\s*(\d+)\s*\}\s*', line):
                has_header = True
                if int(header[1]) != FORMAT:
                    raise ValueError(
                        f"it has format {header[1]}, and this release reads format {FORMAT}. Upgrade Faltung"
                    )
            elif line.strip() and not has_header:
                raise ValueError("it does not start as a file from `faltung db export` does")
            elif line.strip():
                yield number, Record.from_json(line)
        except ValueError as error:
            raise ArgumentError(f"{name}, line {number}: {error}.") from None
    if not has_header:
        raise ArgumentError(f"{name} is empty, so it is not a file from `faltung db export`.")
