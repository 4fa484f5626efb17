"""Rough rates of a device, from which solvers estimate their times. Only the order of the estimates matters."""

from faltung.plans import DeviceInfo
from faltung.problem import Problem

_GPU_LANES = 128  # multiply-adds a clock in one compute unit
_BYTES_PER_UNIT_CLOCK, _CPU_MEMORY_BYTES_PER_CLOCK = 11, 5  # from a GPU's memory or a CPU's last cache; beyond that
CPU_CACHE_BYTES = 2**24


def unit_flops_per_ms(device: DeviceInfo) -> float:
    """The plain fp32 peak of one compute unit."""
    lanes = 2 * device.vector_width if device.is_cpu else _GPU_LANES
    return 2e3 * lanes * device.clock_mhz


def clocks_ms(clocks: float, device: DeviceInfo) -> float:
    return clocks * 1e-3 / device.clock_mhz


def traffic_ms(nbytes: float, device: DeviceInfo, is_reused: bool = False) -> float:
    """Memory that `is_reused` in small parts stays in a CPU's cache."""
    uncached = max(nbytes - CPU_CACHE_BYTES, 0) if device.is_cpu and not is_reused else 0
    clocks = (nbytes - uncached) / _BYTES_PER_UNIT_CLOCK + uncached / _CPU_MEMORY_BYTES_PER_CLOCK
    return clocks_ms(clocks / device.compute_units, device)


def packing_ms(nbytes: float, device: DeviceInfo) -> float:
    """A launch that moves this much for the weights alone."""
    return 0 if device.keeps_weights else launch_ms(device) + traffic_ms(nbytes, device)


def launch_ms(device: DeviceInfo) -> float:
    return 0.025 if device.is_cpu else 0.0025


def overlapped_ms(working_ms: float, moving_ms: float, overlap: float = 2) -> float:
    """Between their sum, at an overlap of 1, and the larger of the two."""
    return float((working_ms**overlap + moving_ms**overlap) ** (1 / overlap))


def roofline_ms(problem: Problem, device: DeviceInfo, efficiency: float) -> float:
    """One launch that reaches this share of the plain fp32 peak."""
    arithmetic = problem.flops / (efficiency * unit_flops_per_ms(device) * device.compute_units)
    return launch_ms(device) + max(arithmetic, traffic_ms(problem.nbytes, device))
