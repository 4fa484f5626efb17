"""The environment variables. They are read once, at first use."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import platformdirs

from faltung.errors import SettingError

_P = ParamSpec("_P")
_T = TypeVar("_T")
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


def _choice(*names: str) -> Callable[[str], str]:
    """Reads one of the names, in any case, or its number. The first is number 1."""

    def parse(text: str) -> str:
        spellings = {spelt: name for i, name in enumerate(names, start=1) if name for spelt in (name, str(i))}
        if text.upper() not in spellings:
            raise ValueError(f"use one of {', '.join(filter(None, names))}, or its number")
        return spellings[text.upper()]

    return parse


def _path(text: str) -> Path | None:
    return Path(os.path.expanduser(text)).absolute() if text else None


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
    debug_conv_immed_fallback: bool = _switch("guessing a solver for a problem that has no record")
    debug_64_bit_indices: bool = _variable(False, _boolean, "True makes kernels index in 64 bits at every size.")
    debug_disable_wgmma: bool = _variable(False, _boolean, "True makes a Hopper GPU use the kernels for Ampere.")
    custom_cache_dir: Path | None = _variable(None, _path, "The folder of compiled kernels.", miopen=True)
    disable_cache: bool = _variable(False, _boolean, "True keeps compiled kernels in memory only.", miopen=True)
    compile_parallel_level: int | None = _variable(None, _count, "How many processes compile at once.", miopen=True)
    find_mode: str | None = _variable(
        None,
        _choice("NORMAL", "FAST", "HYBRID", "", "DYNAMIC_HYBRID", "TRUST_VERIFY", "TRUST_VERIFY_FULL"),
        "When to measure. Unset, a library call never does, and the driver does unless it has a record.",
        miopen=True,
    )
    find_enforce: str = _variable(
        "NONE",
        _choice("NONE", "DB_UPDATE", "SEARCH", "SEARCH_DB_UPDATE", "DB_CLEAN"),
        "When to tune, and whether a record stops that.",
        miopen=True,
    )
    tuning_time_ms_max: int | None = _variable(None, _count, "The time for tuning one problem.", miopen=True)
    debug_tuning_iterations_max: int | None = _variable(None, _count, "The most tries in tuning.", miopen=True)
    user_db_path: Path | None = _variable(None, _path, "The folder of the user's database.", miopen=True)
    system_db_path: Path | None = _variable(None, _path, "A folder of further shipped records.", miopen=True)
    debug_disable_find_db: bool = _variable(False, _boolean, "True uses and stores no record.", miopen=True)
    debug_disable_user_db: bool = _variable(False, _boolean, "True leaves the user's database alone.", miopen=True)
    debug_disable_system_db: bool = _variable(False, _boolean, "True hides the shipped records.", miopen=True)
    enable_logging: bool = _variable(False, _boolean, "True logs each library call with its arguments.", miopen=True)
    enable_logging_cmd: bool = _variable(False, _boolean, "True logs a command that replays each call.", miopen=True)
    enable_logging_mpmt: bool = _variable(False, _boolean, "True adds the thread to each line.", miopen=True)
    enable_logging_elapsed_time: bool = _variable(False, _boolean, "True adds the ms since the start.", miopen=True)
    log_level: int = _variable(0, _count, "1 quiet, 2 fatal, 3 error, 4 warning, 5 info, 6 and 7 debug.", miopen=True)
    check_numerics: int = _variable(0, _count, "Bits that check each call's tensors for NaN and infinity.", miopen=True)
    driver_use_gpu_reference: bool | None = _variable(
        None, _boolean, "The driver's reference: true the device's, false the host's, unset both.", miopen=True
    )
    debug_driver_prng_seed: int = _variable(12345678, _count, "The seed of test data; 0 picks one.", miopen=True)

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
    def database_folder(self) -> Path:
        return self.user_db_path or self.home or platformdirs.user_data_path("faltung")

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


_caches: list[Any] = []
choice_caches: list[dict[Any, Any]] = []
"""Whatever remembers a choice of solver. A new record or solver empties them."""


def derived(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Caches a function of the settings until `reload`."""
    _caches.append(functools.cache(function))
    return cast(Callable[_P, _T], _caches[-1])


def outdate_choices() -> None:
    for cache in choice_caches:
        cache.clear()


def reload() -> None:
    """Make the next use read the environment again."""
    for cache in _caches:
        cache.cache_clear()
    outdate_choices()


@derived
def current() -> Settings:
    """The settings in force."""
    return Settings.read(os.environ)
