"""The environment variables. They are read once, at first use."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import platformdirs

from faltung.errors import SettingError

_TRUE = ("1", "on", "yes", "true", "enable", "enabled")
_FALSE = ("0", "off", "no", "false", "disable", "disabled")


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(f"use one of {', '.join(_TRUE + _FALSE)}")
    return text.lower() in _TRUE


def _count(text: str) -> int:
    if not re.fullmatch(r"0|[1-9][0-9]*|0[xX][0-9a-fA-F]+|0[0-7]+", text):
        raise ValueError("use a whole number that is not negative")
    return int(text, 8 if re.fullmatch(r"0[0-7]+", text) else 0)


def _names(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^;,\s]+", text))


def _path(text: str) -> Path | None:
    return Path(text).expanduser().absolute() if text else None


def _variable(default: object, parse: Callable[[str], object], meaning: str, *, miopen: bool = False) -> Any:
    return field(default=default, metadata={"parse": parse, "meaning": meaning, "miopen": miopen})


def _switch(what: str) -> Any:
    return _variable(True, _boolean, f"False switches off {what}.", miopen=True)


@dataclass(frozen=True)
class Settings:
    """Each field is read from FALTUNG_<NAME>, then from MIOPEN_<NAME> where MIOpen has that variable."""

    device: str = _variable("", str, "The device: an index from `faltung devices`, or part of a name.")
    home: Path | None = _variable(None, _path, "One folder for everything that Faltung stores.")
    portable: bool = _variable(False, _boolean, "True switches off the vendor paths.")
    workspace_limit: int | None = _variable(None, _count, "The most scratch memory that a call may use, in bytes.")
    disable_solvers: tuple[str, ...] = _variable((), _names, "Solvers to switch off: names or ids.")
    debug_find_only_solver: tuple[str, ...] = _variable((), _names, "The only solvers to use.", miopen=True)
    debug_conv_gemm: bool = _switch("the GEMM family")
    debug_conv_direct: bool = _switch("the direct family, naive solvers included")
    debug_conv_winograd: bool = _switch("the Winograd family")
    debug_conv_implicit_gemm: bool = _switch("the implicit GEMM family")
    debug_conv_direct_naive_conv_fwd: bool = _switch("`ConvDirectNaiveConvFwd`")
    debug_conv_direct_naive_conv_bwd: bool = _switch("`ConvDirectNaiveConvBwd`")
    debug_conv_direct_naive_conv_wrw: bool = _switch("`ConvDirectNaiveConvWrw`")
    debug_64_bit_indices: bool = _variable(False, _boolean, "True makes kernels index in 64 bits at every size.")
    custom_cache_dir: Path | None = _variable(None, _path, "The folder of compiled kernels.", miopen=True)
    disable_cache: bool = _variable(False, _boolean, "True keeps compiled kernels in memory only.", miopen=True)
    compile_parallel_level: int | None = _variable(None, _count, "How many processes compile at once.", miopen=True)

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Settings":
        values = {}
        for setting in fields(cls):
            name = spelling(setting.name, environment)
            if name in environment:
                try:
                    values[setting.name] = setting.metadata["parse"](environment[name].strip())
                except ValueError as error:
                    raise SettingError(f"{name} is {environment[name]!r}: {error}.") from None
        return cls(**values)

    @property
    def cache_folder(self) -> Path:
        if self.custom_cache_dir:
            return self.custom_cache_dir / "faltung"
        return self.home / "cache" if self.home else platformdirs.user_cache_path("faltung")


def spelling(setting: str, environment: Mapping[str, str] = os.environ) -> str:
    """The name of the variable from which a field of Settings is read."""
    ours, theirs = f"FALTUNG_{setting.upper()}", f"MIOPEN_{setting.upper()}"
    shared = Settings.__dataclass_fields__[setting].metadata["miopen"]
    return theirs if shared and ours not in environment and theirs in environment else ours


@functools.cache
def current() -> Settings:
    """The settings in force. `current.cache_clear()` makes the next call read the environment again."""
    return Settings.read(os.environ)
