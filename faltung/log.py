"""Logging, through the standard module. Variables that ask for output attach a handler for standard error."""

import functools
import logging

from faltung import settings

LOGGER = logging.getLogger("faltung")
CALLS = logging.getLogger("faltung.calls")  # each library call with its arguments, at level INFO
COMMANDS = logging.getLogger("faltung.commands")  # a driver command that replays each call, at level INFO

_LEVELS = {1: logging.CRITICAL + 1, 2: logging.CRITICAL, 3: logging.ERROR, 4: logging.WARNING, 5: logging.INFO}
_handler = logging.StreamHandler()


@settings.derived
def configure() -> None:
    """Apply the variables. With none set, the application's own logging setup decides."""
    now = settings.current()
    levels = {CALLS: logging.INFO if now.enable_logging else 0, COMMANDS: logging.INFO if now.enable_logging_cmd else 0}
    levels[LOGGER] = _LEVELS.get(now.log_level, logging.DEBUG) if now.log_level else 0
    if not any(levels.values()):
        return
    for logger, level in levels.items():
        logger.setLevel(level or logging.WARNING)
    thread = "%(thread)d " if now.enable_logging_mpmt else ""
    elapsed = " %(relativeCreated)8.3f" if now.enable_logging_elapsed_time else ""
    _handler.setFormatter(logging.Formatter(f"{thread}Faltung{elapsed}: %(levelname)s [%(name)s] %(message)s"))
    LOGGER.addHandler(_handler)
    LOGGER.propagate = False


@functools.cache
def warn_once(message: str) -> None:
    configure()
    LOGGER.warning("%s", message)


def warn_unwritable(folder: object, reason: object) -> None:
    """One warning for all that a missing, full or read-only home breaks."""
    if not _unwritable:
        _unwritable.append(folder)
        warn_once(f"Cannot use {folder} ({reason}), so results are kept in memory only. Set FALTUNG_HOME.")


_unwritable: list[object] = []
