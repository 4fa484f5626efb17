"""The list of solvers, and the settings that switch some of them off."""

import difflib

from faltung import settings
from faltung.errors import ArgumentError, DTypeError, SettingError
from faltung.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD
from faltung.solvers.base import Solver
from faltung.solvers.depthwise import Depthwise
from faltung.solvers.depthwise_bands import DepthwiseBands
from faltung.solvers.depthwise_planes import DepthwisePlanes
from faltung.solvers.depthwise_strips import DepthwiseStrips
from faltung.solvers.direct import Direct
from faltung.solvers.im2col import Im2col
from faltung.solvers.implicit_gemm import ImplicitGemm
from faltung.solvers.mma import Mma
from faltung.solvers.naive import Naive
from faltung.solvers.patch_mma import PatchMma
from faltung.solvers.register_tiles import RegisterTiles
from faltung.solvers.requirements import Refusal
from faltung.solvers.warps import Warps
from faltung.solvers.wgmma import Wgmma
from faltung.solvers.winograd import WINOGRADS

_FIRST_CUSTOM_ID = 10_000

# Ids never change meaning. Those below 1000 are MIOpen's.
_solvers: list[Solver] = [
    Naive(FORWARD, 85),
    Naive(BACKWARD_DATA, 86),
    Naive(BACKWARD_WEIGHTS, 87),
    Im2col(),
    *WINOGRADS,
    ImplicitGemm(),
    Wgmma(),
    Depthwise(),
    Direct(),
    PatchMma(),
    DepthwiseStrips(),
    Mma(),
    RegisterTiles(),
    DepthwiseBands(),
    Warps(),
    DepthwisePlanes(),
]
_BUILT_IN = len(_solvers)


def all_solvers() -> tuple[Solver, ...]:
    return tuple(_solvers)


def custom_solvers() -> tuple[Solver, ...]:
    """Those that were registered."""
    return tuple(_solvers[_BUILT_IN:])


def register(solver: Solver) -> Solver:
    """Add a solver of one's own. Without an id, it gets the next from 10000."""
    if not isinstance(solver, Solver) or not isinstance(getattr(solver, "name", None), str):
        raise DTypeError(f"register takes an instance of a Solver subclass that has a name, but got {type(solver)}.")
    if not solver.name.isidentifier():
        raise ArgumentError(f"The solver's name is {solver.name!r}, but must be made of letters, digits and '_'.")
    for other in _solvers:
        if solver.name.lower() == other.name.lower() or solver.id == other.id:
            raise ArgumentError(f"The name or id of the solver {solver} is taken by {other}.")
    solver.id = solver.id or max(_FIRST_CUSTOM_ID - 1, *(other.id for other in _solvers)) + 1
    _solvers.append(solver)
    settings.outdate_choices()
    return solver


def unregister(solver: Solver) -> None:
    _solvers.remove(solver)
    settings.outdate_choices()


def solver_named(name: str | int) -> Solver:
    """The solver with this name, in any case, or this id."""
    for solver in _solvers:
        if str(name).lower() in (solver.name.lower(), str(solver.id)):
            return solver
    close = difflib.get_close_matches(str(name), [solver.name for solver in _solvers], n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The solvers are {', '.join(map(repr, _solvers))}."
    raise ArgumentError(f"There is no solver {name!r}. {hint}")


def _listed(setting: str) -> list[Solver]:
    try:
        return [solver_named(name) for name in getattr(settings.current(), setting)]
    except ArgumentError as error:
        raise SettingError(f"{settings.spelling(setting)}: {error}") from None


def switched_off(solver: Solver) -> Refusal | None:
    """The setting that rules the solver out, if any."""
    only, disabled = _listed("debug_find_only_solver"), _listed("disable_solvers")
    switches = [f"debug_conv_{solver.family.name.lower()}"]
    if isinstance(solver, Naive):
        switches.append(f"debug_conv_direct_naive_conv_{solver.name[-3:].lower()}")
    for switch in switches:
        if not getattr(settings.current(), switch):
            return Refusal(settings.spelling(switch), "true", "false")
    if solver in disabled:
        return Refusal(settings.spelling("disable_solvers"), f"a list without {solver.name}", disabled)
    if only and solver not in only:
        return Refusal(settings.spelling("debug_find_only_solver"), f"a list with {solver.name}", only)
    return None
