"""Small kernels that must give the right answer before a vendor path is used."""

import numpy as np

from faltung import kernels
from faltung.errors import DeviceError, OutOfMemoryError
from faltung.kernels.macros import wgmma_operands
from faltung.plans import Launch, Plan, TensorMap, TensorMaps
from faltung.problem import BFLOAT16, FLOAT16, FLOAT32
from faltung.problem.dtypes import Array
from faltung.runtime.device import Device
from faltung.runtime.executable import Executable


def _gives(device: Device, given: Array, wanted: Array, maps: tuple[TensorMaps, ...], **defines: int | str) -> bool:
    buffers = {"given": device.upload(given.ravel()), "got": device.allocate(wanted.nbytes)}
    launch = Launch("probe", kernels.read("probes.cl"), ("given", *maps, "got"), 1, 128, {"INDEX": "int", **defines})
    device.poison(buffers["got"])
    Executable(device, Plan((launch,)))(buffers)
    return np.array_equal(device.download(buffers["got"], wanted.dtype, wanted.size), wanted.ravel())


def _ptx(device: Device) -> bool:
    values = np.linspace(-3, 5, 1024, dtype=FLOAT32)
    return _gives(device, values, values.astype(BFLOAT16), (), HAS_PTX=True)


def _wgmma(device: Device) -> bool:
    matrix = np.random.default_rng(0).integers(-4, 5, (64, 64)).astype(FLOAT32)
    maps = TensorMaps((TensorMap(FLOAT16, (64, 64, 1, 1), (64, 4096, 4096), (64, 64, 1, 1)),), copies=1)
    defines: dict[str, int | str] = dict(PROBE_WGMMA=True, HAS_PTX=True, OPERAND_TYPE="float16", SUM_TYPE="float32")
    defines |= wgmma_operands(8, FLOAT16)
    return _gives(device, matrix.astype(FLOAT16), matrix @ matrix[:8].T, (maps,), **defines)


# Each path, the major compute capabilities that have it, and its probe.
_PATHS = {
    "ptx": ("an NVIDIA GPU from Ampere on", range(8, 100), _ptx),
    "wgmma": ("an NVIDIA Hopper GPU", range(9, 10), _wgmma),
}


def run_probes(device: Device) -> dict[str, str | None]:
    """Each vendor path, with None if it works here, or else the reason."""
    capability = device.handle.compute_capability_major_nv if device.is_nvidia else 0
    outcomes: dict[str, str | None] = {}
    for name, (hardware, capabilities, probe) in _PATHS.items():
        if capability not in capabilities:
            outcomes[name] = f"needs {hardware}"
            continue
        try:
            outcomes[name] = None if probe(device) else "its probe gave a wrong answer"
        except OutOfMemoryError:  # memory may come free, so this must not turn a path off for good
            raise
        except DeviceError as error:
            outcomes[name] = str(error)
    return outcomes
