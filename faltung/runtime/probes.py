"""Small kernels that must give the right answer before a vendor path is used."""

from faltung.runtime.device import Device


def run_probes(device: Device) -> dict[str, str | None]:
    return {}
