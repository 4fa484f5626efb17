"""A problem's test data on a device, on which plans are run, checked and timed."""

import functools
from collections.abc import Mapping

import numpy as np

from faltung import kernels
from faltung.kernels.macros import ceil_div
from faltung.plans import DeviceInfo, Launch, Plan
from faltung.problem import FLOAT32, FLOAT64, Problem, Tensor
from faltung.problem.dtypes import Array, is_integer
from faltung.reference import cpu
from faltung.reference.accuracy import Tolerance, Verdict, compare, tolerance
from faltung.reference.data import DEFAULT_SEED, sample_inputs
from faltung.reference.naive import naive_plan
from faltung.runtime import Buffer, Device, Executable, time_ms
from faltung.runtime.memory import require_room

_SUMMARY = np.dtype([("squares", "f4"), ("peak", "f4"), ("worst", "f4"), ("unused", "f4"), ("worst_position", "i8")])
_ELEMENTS_PER_SUMMARY = 1024
_ANY_LIMITS = Tolerance(0.0, 0.0, 0.0, 1.0)


def require_memory(problem: Problem, device: Device, cpu_reference: bool = False) -> None:
    """Refuse a trial that cannot fit, before anything is allocated."""
    hardware, result = device.hardware, problem.result
    inputs = [tensor.span.stop * tensor.dtype.itemsize for tensor in problem.inputs]
    buffers = [*inputs, result.span.stop * result.dtype.itemsize, result.size * max(result.dtype.itemsize, 4)]
    on_host = sum(inputs) + (sum(buffers) if hardware.is_cpu else 0) + (24 * result.size if cpu_reference else 0)
    require_room("Running and checking this problem", hardware, buffers, on_host)


def _expected(result: Tensor) -> Tensor:
    """Where the device's reference goes: unrounded, unless the result is an integer."""
    return result.compact("expected", result.dtype if result.dtype == FLOAT64 or is_integer(result.dtype) else FLOAT32)


def _comparison(result: Tensor, device: DeviceInfo, limits: Tolerance) -> Launch:
    expected = _expected(result)
    group_size = 1 if device.is_cpu else min(128, device.max_group_size)
    dense = result.strides == expected.strides
    sizes: dict[str, int | float] = dict(RELATIVE=limits.relative, ABSOLUTE=limits.absolute, SCALE=limits.scale)
    sizes |= dict(ELEMENTS=result.size, ACTUAL_OFFSET=result.offset)
    for i, axis in enumerate(() if dense else result.order):
        sizes |= {f"EXTENT_{i}": result.shape[axis], f"ACTUAL_STRIDE_{i}": result.strides[axis]}
    defines: dict[str, int | str] = dict(
        INDEX="long",
        REAL="double" if device.has_float64 else "float",
        ACTUAL_TYPE=result.dtype.name,
        EXPECTED_TYPE=expected.dtype.name,
        ACTUAL_IS_DENSE=dense,
        COUNT=_ELEMENTS_PER_SUMMARY,
    )
    groups = ceil_div(result.size, group_size * _ELEMENTS_PER_SUMMARY)
    buffers = ("actual", "expected", "summaries")
    return Launch("compare", kernels.read("compare.cl"), buffers, groups, group_size, defines, sizes)


def reference_plans(problem: Problem, device: DeviceInfo, limits: Tolerance = _ANY_LIMITS) -> tuple[Plan, Plan]:
    """The device's reference, and the comparison with it. Their programs do not depend on the limits."""
    expected = problem.with_result(_expected(problem.result), problem.epilogue)
    return naive_plan(expected, device), Plan((_comparison(problem.result, device, limits),))


class Trial:
    """`run` a plan, then judge what it wrote. Each reference is computed once, when it is first needed."""

    def __init__(
        self, problem: Problem, device: Device, inputs: Mapping[str, Array] | None = None, seed: int = DEFAULT_SEED
    ) -> None:
        """`inputs` holds the flat contents of some or all buffers; test data from `seed` fills the rest."""
        self.problem, self.device = problem, device
        result = problem.result
        require_memory(problem, device)
        self.buffers = {result.buffer: device.allocate(result.span.stop * result.dtype.itemsize)}
        self.inputs = {**sample_inputs(problem, seed), **(inputs or {})}
        self.buffers |= {tensor.buffer: device.upload(self.inputs[tensor.buffer]) for tensor in problem.inputs}
        self.tolerance, self._expected = tolerance(problem, self.inputs), _expected(result)
        self._plans = reference_plans(problem, device.hardware, self.tolerance)

    def run(self, executable: Executable) -> None:
        """Run once, with NaN in the result and in the workspace, and wait."""
        with self.device.lock:
            self.device.poison(self.buffers[self.problem.result.buffer])
            for name, nbytes in executable.plan.scratch_bytes.items():
                self.device.poison(self.device.scratch(name, nbytes), nbytes)
            executable(self.buffers)
        self.device.finish()

    def time_ms(self, executable: Executable, count: int = 1) -> float:
        """The mean of `count` runs. `run` first, since some drivers compile at the first launch."""
        return time_ms(self.device, lambda _: executable(self.buffers), count)

    def result(self) -> Array:
        """The six axes of what the last run wrote."""
        return self._download(self.problem.result, self.buffers[self.problem.result.buffer])

    def device_reference(self) -> Array:
        return self._download(self._expected, self._expected_buffer)

    @functools.cached_property
    def cpu_reference(self) -> Array:
        return cpu.convolve(self.problem, self.inputs)

    def against_cpu_reference(self) -> Verdict:
        return compare(self.result(), self.cpu_reference, self.tolerance)

    def against_cpu_samples(self, count: int = 64) -> Verdict:
        """Like `against_cpu_reference` on random elements, the first and the last, at a fraction of the cost."""
        result = self.problem.result
        picks = np.random.default_rng(0).integers(max(result.size, 1), size=count if result.size else 0)
        picks[:1], picks[-1:] = 0, result.size - 1
        indices = np.stack(np.unravel_index(picks, [max(size, 1) for size in result.shape]), axis=1)
        actual = np.array([self._element(result, self.buffers[result.buffer], tuple(index)) for index in indices])
        verdict = compare(actual, cpu.convolve_at(self.problem, self.inputs, indices), self.tolerance)
        worst_index = tuple(indices[verdict.worst_index].tolist()) if result.size else ()
        return Verdict(**{**vars(verdict), "worst_index": worst_index})

    def against_device_reference(self) -> Verdict:
        """Compares on the device: only a summary crosses to the host."""
        result, limits = self.problem.result, self.tolerance
        if not result.size:
            return Verdict(0.0, limits.rms, 0.0, (), 0.0, 0.0)
        launch, actual = self._plans[1].launches[0], self.buffers[result.buffer]
        count = launch.groups * launch.group_size
        buffer = self.device.allocate(count * _SUMMARY.itemsize)
        self.device.poison(buffer)
        self._compare({"actual": actual, "expected": self._expected_buffer, "summaries": buffer})
        summaries = self.device.download(buffer, _SUMMARY, count)
        worst = summaries[summaries["worst"].argmax()]
        ordered = np.unravel_index(worst["worst_position"], [result.shape[axis] for axis in result.order])
        index = tuple(int(ordered[result.order.index(axis)]) for axis in range(6))
        squares, peak = float(summaries["squares"].sum(dtype=np.float64)), float(summaries["peak"].max())
        return Verdict(
            limits.normalised_rms(squares, peak, result.size),
            limits.rms,
            float(worst["worst"]),
            index,
            self._element(result, actual, index),
            self._element(self._expected, self._expected_buffer, index),
        )

    @functools.cached_property
    def _expected_buffer(self) -> Buffer:
        buffer = self.device.allocate(self._expected.nbytes)
        self.device.poison(buffer)
        Executable(self.device, self._plans[0])({**self.buffers, "expected": buffer})
        return buffer

    @functools.cached_property
    def _compare(self) -> Executable:
        return Executable(self.device, self._plans[1])

    def _download(self, tensor: Tensor, buffer: Buffer) -> Array:
        return tensor.view(self.device.download(buffer, tensor.dtype, tensor.span.stop))

    def _element(self, tensor: Tensor, buffer: Buffer, index: tuple[int, ...]) -> float:
        position = tensor.offset + int(np.dot(index, tensor.strides))
        return float(self.device.download(buffer, tensor.dtype, 1, position)[0])
