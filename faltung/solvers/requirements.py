"""What a solver needs of a problem or a device, and the refusal when it is not so."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from faltung.plans import DeviceInfo
from faltung.problem import FLOAT64, INT32, Problem


@dataclass(frozen=True)
class Refusal:
    """One reason why a solver does not take a problem."""

    subject: str
    needs: object
    got: object
    why: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: needs {self.needs}, got {self.got}" + (f" ({self.why})" if self.why else "")


Requirement = Callable[[Problem, DeviceInfo], Refusal | None]


def equals(attribute: str, value: object, why: str = "") -> Requirement:
    """An attribute of the problem, such as "stride" or "x.channels_last", has this value."""

    def check(problem: Problem, _: DeviceInfo) -> Refusal | None:
        got = attrgetter(attribute)(problem)
        return None if got == value else Refusal(attribute, value, got, why)

    return check


def one_of(attribute: str, *values: object, why: str = "") -> Requirement:
    def check(problem: Problem, _: DeviceInfo) -> Refusal | None:
        got = attrgetter(attribute)(problem)
        return None if got in values else Refusal(attribute, " or ".join(map(str, values)), got, why)

    return check


def at_most(subject: str, measure: Callable[[Problem], int], limit: int, why: str = "") -> Requirement:
    def check(problem: Problem, _: DeviceInfo) -> Refusal | None:
        got = measure(problem)
        return None if got <= limit else Refusal(subject, f"at most {limit}", got, why)

    return check


def at_least(subject: str, measure: Callable[[Problem], int], limit: int, why: str = "") -> Requirement:
    def check(problem: Problem, _: DeviceInfo) -> Refusal | None:
        got = measure(problem)
        return None if got >= limit else Refusal(subject, f"at least {limit}", got, why)

    return check


def feature(name: str, why: str = "") -> Requirement:
    """The device has passed the probe of this vendor path."""

    def check(_: Problem, device: DeviceInfo) -> Refusal | None:
        return None if name in device.features else Refusal("device", name, f"{device.name} without it", why)

    return check


def kind_of_device(is_cpu: bool, why: str = "") -> Requirement:
    def check(_: Problem, device: DeviceInfo) -> Refusal | None:
        return None if device.is_cpu == is_cpu else Refusal("device", "a CPU" if is_cpu else "a GPU", device.name, why)

    return check


def float64_where_needed(problem: Problem, device: DeviceInfo) -> Refusal | None:
    """Every solver needs this."""
    types = [tensor.dtype for tensor in (problem.result, *problem.inputs)]
    scaled_int32 = problem.result.dtype == INT32 and problem.epilogue.parts
    if device.has_float64 or not (FLOAT64 in types or scaled_int32):
        return None
    why = "an epilogue on int32 is exact only in float64" if scaled_int32 else "a tensor has that type"
    return Refusal("device", "float64", f"{device.name} without it", why)
