"""Choosing ahead of the call: `find` measures the solvers, and `plan` keeps a layer ready to run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from faltung import finder, kernels
from faltung.api import arrays, calls
from faltung.api.calls import Call, Job, Kept
from faltung.api.choosing import search_request
from faltung.api.keywords import AnyArray
from faltung.api.operations import conv, handler
from faltung.errors import ArgumentError, DTypeError
from faltung.problem import Problem


def _job_of(operation: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Job:
    token = handler.set(lambda job: job)
    try:
        job = operation(*arguments, **keywords)
    finally:
        handler.reset(token)
    if not isinstance(job, Job):
        raise DTypeError(f"operation is {operation!r}, but must be one of Faltung's, such as faltung.conv.")
    return job


def find(
    *arguments: Any,
    operation: Callable[..., Any] = conv,
    tune: bool = False,
    seconds: float | None = None,
    fresh: bool = False,
    **keywords: Any,
) -> finder.Ranking:
    """Verify and time every solver for `operation(*arguments, **keywords)`, and store the ranking for later calls.

    It uses test data, and reads only the arrays' shapes, strides and types. A stored ranking is returned as it is,
    unless `fresh`. `tune` also searches each solver's configurations, for about `seconds`.
    """
    job = _job_of(operation, arguments, keywords)
    request = search_request(job.options, tune=tune, seconds=seconds, fresh=fresh)
    return finder.find(Call(job).problem, job.device, request)


def _keep(job: Job, name: str) -> Kept:
    array, device = job.arrays[name], job.device
    if not job.on_queue:
        view, flatten = arrays.host_view(name, array)
        return Kept(view, device.upload(flatten(array)))
    view = arrays.device_view(name, array)
    (below, span), itemsize = view.reach, view.dtype.itemsize
    buffer = device.copy(array.base_data, (view.offset - below) * itemsize, span * itemsize, device.events_of(array))
    return Kept(replace(view, offset=below), buffer)


class Planned:
    """An operation with its options, and its own copy of the weights, the bias and any per-channel alpha.

    Call it with the other operands, in the operation's order, and `residual` or `out` if there are any. They may have
    other shapes than those it was planned with, at the price of choosing again.
    """

    def __init__(self, job: Job) -> None:
        self._job = replace(job, arrays={})
        self._kept: dict[str, Kept] = {name: _keep(job, name) for name in ("w", "bias", "scale") if name in job.arrays}
        self._operands = [name for name in job.arrays if name in ("x", "y")]
        self._needs_residual = "residual" in job.arrays
        self._calls: dict[object, Call] = {}
        self._names, leader = ("residual", "out", *self._operands), job.arrays[self._operands[0]]
        self._kind, self._context = type(leader), getattr(leader, "context", None)
        given = {name: job.arrays[name] for name in self._names if name in job.arrays}
        self._first = self._prepare(given)
        self._calls[tuple(part for name in given for part in (name, calls.signature(given[name])))] = self._first

    def _prepare(self, given: dict[str, Any]) -> Call:
        call = Call(replace(self._job, arrays={**given, **self._kept}))
        call.keep_packed_weights()
        return call

    def _checked(self, name: str, array: Any) -> Any:
        job = self._job
        if calls.is_device_array(array) != job.on_queue or (job.on_queue and array.context != job.device.context):
            side = "pyopencl arrays of one context" if job.on_queue else "NumPy arrays"
            raise DTypeError(f"The plan was made for {side}, but {name} is not one.")
        return array if job.on_queue else arrays.as_host_array(name, array)

    def __call__(self, *operands: AnyArray, residual: AnyArray = None, out: AnyArray = None) -> AnyArray:
        if len(operands) != len(self._operands) or (residual is None and self._needs_residual):
            residual_too = " and a residual" * self._needs_residual
            raise ArgumentError(f"The plan takes {len(self._operands)} operand(s){residual_too}. It holds the weights.")
        given = {}
        key: tuple[object, ...] = ()
        for name, array in zip(self._names, (residual, out, *operands)):  # noqa: B905  checked above
            if array is not None:
                if type(array) is not self._kind or getattr(array, "context", None) is not self._context:
                    array = self._checked(name, array)
                given[name] = array
                key += name, calls.signature(array)
        call = self._calls.get(key) or calls.remember(self._calls, key, self._prepare(given))
        return call.on_queue(given) if self._job.on_queue else call.on_host(given)

    @property
    def problem(self) -> Problem:
        return self._first.problem

    @property
    def solution(self) -> finder.Solution:
        return self._first.chosen[0]

    @property
    def source(self) -> str:
        """The OpenCL C of each distinct program, in the order of their launches."""
        texts = dict.fromkeys(kernels.program_text(launch) for launch in self._first.chosen[1].plan.launches)
        return "\n".join(f"// Program {number}\n{text}" for number, text in enumerate(texts, start=1))


def plan(*arguments: Any, operation: Callable[..., Any] = conv, **keywords: Any) -> Planned:
    """Choose and compile now for `operation(*arguments, **keywords)`, and return it as a reusable callable."""
    return Planned(_job_of(operation, arguments, keywords))
