"""Verified convolution kernels for any OpenCL device.

Each name is imported at its first use, so importing the package touches no driver and costs no time.
"""

import importlib
from typing import TYPE_CHECKING, Any

from faltung.errors import (
    ArgumentError,
    BuildError,
    DeviceError,
    DTypeError,
    FaltungError,
    NoSolverError,
    NumericsError,
    OutOfMemoryError,
    SettingError,
    ShapeError,
    StorageError,
)

if TYPE_CHECKING:
    from faltung.api.operations import (
        conv,
        conv_backward_bias,
        conv_backward_data,
        conv_backward_weights,
        conv_transpose,
        matmul,
        output_shape,
    )
    from faltung.api.planning import find, plan
    from faltung.solvers import Solver, Space, register

__all__ = [
    "ArgumentError",
    "BuildError",
    "DTypeError",
    "DeviceError",
    "FaltungError",
    "NoSolverError",
    "NumericsError",
    "OutOfMemoryError",
    "SettingError",
    "ShapeError",
    "Solver",
    "Space",
    "StorageError",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "find",
    "matmul",
    "output_shape",
    "plan",
    "register",
]
_HOMES = {
    "find": "api.planning",
    "plan": "api.planning",
    "Solver": "solvers",
    "Space": "solvers",
    "register": "solvers",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'faltung' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"faltung.{_HOMES.get(name, 'api.operations')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
