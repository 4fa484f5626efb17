"""Finding the commands in lists and raw logs, as users have them."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import click

from faltung.driver import BAD_USAGE_ERRORS, BASES, commands
from faltung.driver.commands import Command
from faltung.errors import ArgumentError

MAX_COMMAND_CHARACTERS = 2**14
files_argument = click.argument(
    "files", nargs=-1, required=True, type=click.File(encoding="utf-8-sig", errors="replace")
)

_COLOURS = re.compile(r"\x1b\[[0-9;]{0,32}[A-Za-z]")
_START = re.compile(
    r"""(?:MIOpenDriver(?:\.exe)?["']?:?|\bfaltung(?: find)?)\s+(?=\w+(?:\s+[-\u2010-\u2015\u2212]|\s*$))"""
)
_BARE_START = re.compile(rf"[\s$>]*(?=(?:{'|'.join(BASES)})\s)")
_END = re.compile(r"\s(?:#(?<!-#)|\d?>|\||&&|&\s*$)|(?<!-)[;|`]")  # a comment, or the rest of a shell's line
_CONTINUES = ("\\", "^", "`")  # in sh, cmd and PowerShell
_OLD_DIRECTIONS = {"BackwardData": "2", "BackwardWeights": "4", "Forward": "1"}
_OLD_PREFIX = re.compile(rf"miopen(?:Find)?Convolution({'|'.join(_OLD_DIRECTIONS)})\w{{0,32}}:")


@dataclass(frozen=True)
class Line:
    """A command in a file: parsed, or with the reason that it is invalid. With neither, it is another operation's."""

    file: str
    number: int
    text: str
    command: Command | None = None
    error: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"


def _joined(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line with those that continue it, and the number of the first."""
    parts: list[str] = []
    for number, line in enumerate(lines, start=1):
        parts.append(_COLOURS.sub("", line).strip().lstrip("\ufeff"))
        if parts[-1].endswith("\\") or parts[-1][-2:] in (f" {mark}" for mark in _CONTINUES):
            parts[-1] = parts[-1][:-1]
            continue
        yield number - len(parts) + 1, " ".join(parts)
        parts = []
    if parts:
        yield number - len(parts) + 1, " ".join(parts)


def _words(prefix: str, text: str) -> list[str]:
    if len(text) > MAX_COMMAND_CHARACTERS:
        raise ArgumentError(f"The command has {len(text)} characters. The limit is {MAX_COMMAND_CHARACTERS}.")
    if dash := re.search(r"[\u2010-\u2015\u2212]\S*", text):
        raise ArgumentError(f"{dash[0]!r} starts with a typographic dash. Flags start with '-'.")
    try:
        base, *words = shlex.split(" ".join(text.split()))
    except ValueError as error:
        raise ArgumentError(f"{error}.") from None
    old = _OLD_PREFIX.search(prefix)  # MIOpen 1.x tells the direction only there
    return [base, *(["-F", _OLD_DIRECTIONS[old[1]]] if old and base.startswith("conv") else []), *words]


def read_lines(file: Iterable[str], name: str, **overrides: Any) -> Iterator[Line]:
    """Each distinct command. The overrides replace flags, by their long names."""
    seen = set()
    for number, line in _joined(file):
        start = None if line.startswith("#") else _START.search(line) or _BARE_START.match(line)
        if start is None:
            continue
        prefix, text = line[: start.start()], _END.split(line[start.end() :], maxsplit=1)[0].strip()
        if prefix.count('"') % 2 or prefix.count("'") % 2:  # the whole command stands in quotes
            text = text.rstrip(",").rstrip("\"'")
        shown = " ".join(text[:MAX_COMMAND_CHARACTERS].split())
        if (key := (shown, *_OLD_PREFIX.findall(prefix))) in seen:
            continue
        seen.add(key)
        if not shown.lower().startswith(("conv", "cba", "cai", "gemm")):
            yield Line(name, number, shown)
            continue
        try:
            yield Line(name, number, shown, commands.parse(_words(prefix, text), **overrides))
        except BAD_USAGE_ERRORS as error:
            yield Line(name, number, shown, error=str(error))


def read_files(files: Iterable[TextIO], **overrides: Any) -> list[Line]:
    lines = []
    for file in files:
        name = getattr(file, "name", "-")
        if not (found := list(read_lines(file, name, **overrides))):
            raise ArgumentError(
                f"{name} holds no command. It must be UTF-8 text, with lines such as `MIOpenDriver conv -n 1 ...`, "
                "which a program logs under MIOPEN_ENABLE_LOGGING_CMD=1."
            )
        lines += found
    return lines
