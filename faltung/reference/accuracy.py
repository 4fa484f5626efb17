"""What a right answer is: the limits on the error, and the verdict on a result. docs/accuracy.md explains them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from faltung.problem import BACKWARD_WEIGHTS, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Problem, Tensor
from faltung.problem.dtypes import Array, is_integer

# Per type of result: the normalised RMS error, and an element's error in parts of the reference and of the scale.
_LIMITS = {
    FLOAT64: (1e-13, 2.0**-53, 2.0**-38),
    FLOAT32: (1.5e-6, 2.0**-24, 2.0**-12),
    FLOAT16: (5e-4, 2.0**-11, 2.0**-12),
    BFLOAT16: (4e-3, 2.0**-8, 2.0**-12),
}
_SMALLEST_NORMAL = {FLOAT64: 2.0**-1022, FLOAT32: 2.0**-126, FLOAT16: 2.0**-14, BFLOAT16: 2.0**-126}
_TF32_RMS, _TF32_ABSOLUTE = 5e-4, 2.0**-6
_SAMPLE = 2**16  # elements that stand for a tensor's RMS
_CHUNK = 2**18


@dataclass(frozen=True)
class Tolerance:
    """Each element may be off by relative * |reference| + absolute. `scale` is the size of a typical sum."""

    rms: float
    relative: float
    absolute: float
    scale: float

    def normalised_rms(self, scaled_squares: float, scaled_peak: float, count: int) -> float:
        """MIOpen's measure, from errors and magnitudes in units of `scale`. Its divisor is at least 4 of those."""
        return math.sqrt(scaled_squares / max(count, 1)) / max(scaled_peak, 4.0)


@dataclass(frozen=True)
class Verdict:
    """How a result compares with a reference. `worst_share` is the most of its own bound that an element uses."""

    rms_error: float
    rms_limit: float
    worst_share: float
    worst_index: tuple[int, ...]  # along the six axes of the result
    worst_actual: float
    worst_expected: float

    @property
    def passed(self) -> bool:
        return self.rms_error <= self.rms_limit and self.worst_share <= 1

    def __str__(self) -> str:
        return (
            f"RMS error {self.rms_error:.3g} (limit {self.rms_limit:g}); the worst element is {self.worst_actual:.9g} "
            f"for {self.worst_expected:.9g}, {self.worst_share:.3g} times its bound"
        )


def _magnitudes(tensor: Tensor, storage: Mapping[str, Array]) -> Array:
    view = tensor.view(storage[tensor.buffer])
    if tensor.size > _SAMPLE:
        view = view[np.unravel_index(np.random.default_rng(0).integers(tensor.size, size=_SAMPLE), tensor.shape)]
    values = np.abs(view.astype(np.float64))
    return values[np.isfinite(values)]


def _rms(tensor: Tensor | None, storage: Mapping[str, Array]) -> float:
    values = _magnitudes(tensor, storage) if tensor else np.zeros(0)
    peak = float(values.max(initial=0))
    return peak * math.sqrt(np.mean((values / peak) ** 2)) if peak else 0.0


def _scale(problem: Problem, storage: Mapping[str, Array]) -> float:
    """sqrt(terms) * rms(a) * rms(b), carried through the epilogue."""
    epilogue, (a, b) = problem.epilogue, problem.operands
    scale = math.sqrt(problem.terms) * _rms(a, storage) * _rms(b, storage) * abs(epilogue.alpha)
    if epilogue.scale:
        scale *= float(_magnitudes(epilogue.scale, storage).max(initial=0))
    scale += _rms(epilogue.bias, storage) + abs(epilogue.beta) * _rms(epilogue.residual, storage)
    arguments = [abs(value) for value in epilogue.activation_args]
    if epilogue.activation == "power":  # its slope four scales from 0
        shift, factor, exponent = arguments
        base = max(shift + 4 * factor * scale, 1.0)
        return max(scale * factor * exponent, 1.0) * math.pow(base, max(exponent - 1, 0))
    if epilogue.activation in ("leaky_relu", "elu", "tanh"):
        return scale * max(math.prod(arguments), 1.0)
    if epilogue.activation in ("sigmoid", "softplus"):  # not 0 at 0, so they round at this size
        return max(scale, 0.25)
    return scale


def tolerance(problem: Problem, storage: Mapping[str, Array]) -> Tolerance:
    """The limits for the problem on these inputs, whatever the solver."""
    dtype = problem.result.dtype
    if is_integer(dtype):
        return Tolerance(0.0, 0.0, 0.0, 1.0)
    rms, relative, absolute = _LIMITS[dtype]
    if dtype == FLOAT32 and problem.direction is BACKWARD_WEIGHTS:
        rms *= 2
    if problem.allow_tf32:
        rms, absolute = max(rms, _TF32_RMS), _TF32_ABSOLUTE
    smallest_normal = _SMALLEST_NORMAL[dtype]  # below it, rounding errors stop shrinking
    scale = max(_scale(problem, storage), smallest_normal)
    return Tolerance(rms, relative, absolute * scale + relative * smallest_normal, scale)


def compare(actual: Array, expected: Array, limits: Tolerance) -> Verdict:
    """The verdict on a host array. A value that is not finite passes only where the reference has the same one."""
    squares, peak, worst, worst_position, done = 0.0, 0.0, 0.0, 0, 0
    flags = ["external_loop", "buffered", "zerosize_ok"]
    chunks = np.nditer([actual, expected], flags, None, ["f8", "f8"], "C", "unsafe", buffersize=_CHUNK)  # type: ignore[call-overload]
    with np.errstate(all="ignore"):
        for got, wanted in chunks:
            difference = np.abs(got - wanted)
            shares = difference / (limits.relative * np.abs(wanted) + limits.absolute)
            magnitudes = np.maximum(np.abs(got), np.abs(wanted))
            if not np.isfinite(shares).all():
                same, finite = (got == wanted) | (np.isnan(got) & np.isnan(wanted)), np.isfinite(difference)
                difference, shares = (np.where(same, 0, np.where(finite, v, np.inf)) for v in (difference, shares))
                magnitudes = np.where(finite, magnitudes, 0)
            squares += float(np.sum(np.square(difference / limits.scale)))
            peak = max(peak, float(magnitudes.max()) / limits.scale)
            if shares.max() > worst:
                worst, worst_position = float(shares.max()), done + int(shares.argmax())
            done += got.size
    if not done:
        return Verdict(0.0, limits.rms, 0.0, (), 0.0, 0.0)
    index = tuple(map(int, np.unravel_index(worst_position, actual.shape)))
    rms = limits.normalised_rms(squares, peak, done)
    return Verdict(rms, limits.rms, worst, index, float(actual[index]), float(expected[index]))
