"""Running a call. All that does not depend on the arrays' contents is worked out once, and remembered."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from faltung import finder, settings
from faltung.api import arrays
from faltung.api.arrays import View
from faltung.api.choosing import choose, log_call
from faltung.api.keywords import KeywordsWithBias
from faltung.api.numerics import check_numerics
from faltung.errors import ArgumentError, DTypeError
from faltung.plans import PACKED
from faltung.problem import Problem
from faltung.problem.dtypes import Array
from faltung.runtime import Buffer, Device, Event, Executable, device_for_queue, get_device
from faltung.runtime.device import DriverError, driver_error
from faltung.runtime.memory import require_room

Builder = Callable[[Mapping[str, View], Mapping[str, Any]], tuple[Problem, View]]
KEYWORDS = frozenset(KeywordsWithBias.__annotations__)
_MAX_CALLS = 1024
T = TypeVar("T")


@dataclass(frozen=True)
class Kept:
    """A copy of an array that a plan keeps on its device."""

    view: View
    buffer: Buffer


@dataclass
class Job:
    """One call, unpacked. `arrays` is by the name of the buffer, with "out" for the result."""

    build: Builder
    arrays: dict[str, Any]
    options: dict[str, Any]
    device: Device
    on_queue: bool  # the arrays are pyopencl's


def is_device_array(value: object) -> bool:
    module = sys.modules.get("pyopencl.array")  # slow to import, and whoever has such an array has done so
    return module is not None and isinstance(value, module.Array)


def _queue_device(given: dict[str, Any], queue: Any, choice: object) -> Device:
    if on_host := [name for name, array in given.items() if not is_device_array(array)]:
        raise DTypeError(f"Some arrays are on a device, but not {' or '.join(on_host)}. Move them all to one side.")
    queue = queue or next((array.queue for array in given.values() if array.queue is not None), None)
    if queue is None or choice is not None:
        raise ArgumentError("Device arrays run on their own queue, or on the one given as queue. They take no device.")
    device = device_for_queue(queue)
    for name, array in given.items():
        if array.context != device.context:
            raise ArgumentError(f"{name} belongs to another OpenCL context than the queue.")
    return device


def unpack(build: Builder, given: dict[str, Any], options: dict[str, Any], keywords: dict[str, Any]) -> Job:
    """Sorts the keywords into arrays, options and the device."""
    queue = choice = None
    for name, value in keywords.items():
        if name not in KEYWORDS:
            raise DTypeError(f"There is no keyword {name!r}. The keywords are {', '.join(sorted(KEYWORDS))}.")
        if value is None:
            continue
        if name in ("out", "bias", "residual"):
            given[name] = value
        elif name == "alpha" and (
            isinstance(value, list | tuple) or getattr(value, "shape", None) or is_device_array(value)
        ):
            wide = any(getattr(array, "dtype", None) == np.float64 for array in given.values())
            given["scale"] = np.array(value, "f8" if wide else "f4") if isinstance(value, list | tuple) else value
        elif name == "queue":
            queue = value
        elif name == "device":
            choice = value
        else:
            options[name] = value
    for name, array in given.items():
        if type(array) is not np.ndarray:
            if is_device_array(array):
                return Job(build, given, options, _queue_device(given, queue, choice), on_queue=True)
            given[name] = arrays.as_host_array(name, array)
    return Job(build, given, options, get_device(choice) if queue is None else device_for_queue(queue), on_queue=False)


def signature(array: Any) -> object:
    if type(array) is np.ndarray:
        return array.shape, array.strides, array.dtype, array.flags.aligned
    return array.shape, array.strides, array.dtype, array.offset, None


class Call:
    """A job's problem and executable, for any arrays that are laid out as the job's are."""

    def __init__(self, job: Job) -> None:
        self.device, self._options = job.device, job.options
        self._views: dict[str, View] = {}
        self._flatten: dict[str, Callable[[Array], Array]] = {}
        for name, array in job.arrays.items():
            if isinstance(array, Kept):
                self._views[name] = array.view
            elif job.on_queue:
                self._views[name] = arrays.device_view(name, array)
                arrays.check_within_buffer(name, self._views[name], array.base_data)
            else:
                self._views[name], self._flatten[name] = arrays.host_view(name, array)
        out = job.arrays.get("out")
        # Only a dense host array is written in place: copying back a whole span would overwrite its gaps.
        self._writes_in_place = out is None or job.on_queue or self._is_dense(out)
        if not self._writes_in_place:
            self._views["out"] = arrays.host_view("out", np.empty_like(out, self._views["out"].dtype))[0]
        self.problem, self._result = job.build(self._views, job.options)
        if self.problem.result.overlaps_itself or (out is not None and 0 in self._strides_of(out)):
            raise ArgumentError(f"out has strides {getattr(out, 'strides', ())}, which put two elements in one place.")
        sizes = [len(t.span) * t.dtype.itemsize for t in (self.problem.result, *self.problem.inputs)]
        require_room("This call", self.device.hardware, sizes, 0 if job.on_queue or out is not None else sizes[0])
        self._name, self._checks = self.problem.result.buffer, settings.current().check_numerics
        kept = {name: array.buffer for name, array in job.arrays.items() if isinstance(array, Kept)}
        self._inputs = [t.buffer for t in self.problem.inputs if t.buffer in job.arrays and t.buffer not in kept]
        self._constants = kept | {
            tensor.buffer: self.device.upload(np.ones(1, tensor.dtype))
            for tensor in self.problem.operands
            if tensor.buffer not in job.arrays  # the image of a bias gradient
        }
        self._result_strides = self._result.byte_strides
        self._keeps_weights = "w" in kept
        self._size, self._is_packed = self.problem.result.size, False

    @staticmethod
    def _strides_of(array: Any) -> list[int]:
        return [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1 and array.size]

    def _is_dense(self, out: Array) -> bool:
        view = self._views["out"]
        return view.is_dense and view.byte_strides == out.strides and out.flags.aligned and out.dtype.isnative

    @functools.cached_property
    def chosen(self) -> tuple[finder.Solution, Executable]:
        build = functools.partial(Executable, self.device)
        return choose(self.problem, self.device, self._options, build, self._keeps_weights)

    def keep_packed_weights(self) -> None:
        """For weights that never change: pack them in the first run only."""
        if nbytes := self.chosen[1].plan.packed_bytes:
            self._constants[PACKED] = self.device.allocate(nbytes)

    def _launch(self, buffers: dict[str, Buffer], wait_for: list[Event] | None = None) -> list[Event]:
        solution, executable = self.chosen
        log_call(self.problem, self._options, solution)
        if self._checks:
            for event in wait_for or ():
                event.wait()
            check_numerics(self.device, self.problem.inputs, buffers, "input")
        events = executable(buffers, wait_for, self._is_packed)
        self._is_packed = PACKED in buffers
        if self._checks:
            check_numerics(self.device, [self.problem.result], buffers, "result")
        return events

    def _check_out(self, out: Any, given: Mapping[str, Any]) -> None:
        for name in self._inputs:
            arrays.check_no_overlap(out, name, given[name])

    def on_host(self, given: Mapping[str, Any]) -> Array:
        device, out, buffers = self.device, given.get("out"), dict(self._constants)
        in_place, wrapped = device.hardware.is_cpu, [] if out is None else [out]
        if out is not None:
            if not out.flags.writeable:
                raise ArgumentError("out is read-only.")
            self._check_out(out, given)
        for name in self._inputs:
            storage = self._flatten[name](given[name])
            can_wrap = in_place and device.can_wrap(storage, wrapped)
            buffers[name] = device.wrap(storage, writable=False) if can_wrap else device.upload(storage)
            wrapped.append(storage)
        if out is not None and self._writes_in_place:
            result, storage = out, self._flatten["out"](out)
        else:
            storage = device.host_storage(self._size, self._result.dtype)
            result = np.ndarray(self._result.shape, storage.dtype, storage.view(np.uint8), 0, self._result_strides)
        buffers[self._name] = device.wrap(storage, writable=True) if in_place else device.allocate(storage.nbytes)
        try:
            self._launch(buffers)
            device.read_into(storage, buffers[self._name])
        except BaseException:
            device.finish()  # kernels may still be using the arrays' memory
            raise
        if not self._writes_in_place:
            out[...] = result  # type: ignore[index]
        return result if out is None else cast(Array, out)

    @functools.cached_property
    def _new_result(self) -> Callable[..., Any]:
        from pyopencl import array

        view, queue = self._result, self.device.queue
        template = array.Array(
            queue, view.shape, view.dtype, strides=self._result_strides, data=self.device.allocate(0)
        )
        return functools.partial(array.empty_like, template, queue)

    def on_queue(self, given: Mapping[str, Any]) -> Any:
        out, buffers, wait_for, allocator = given.get("out"), dict(self._constants), [], None
        for name in self._inputs:
            array = given[name]
            buffers[name], allocator = array.base_data, allocator or array.allocator
            if array.events:
                wait_for += self.device.events_of(array)
        if out is None:
            try:
                out = self._new_result(allocator)
            except DriverError as error:
                raise driver_error(error, "allocating the result") from error
        else:
            self._check_out(out, given)
            wait_for += self.device.events_of(out)
        buffers[self._name] = out.base_data
        out.events[:] = self._launch(buffers, wait_for)  # add_event would wait for old ones
        return out


_calls: dict[object, Call] = {}
settings.choice_caches.append(_calls)


def remember(calls: dict[object, T], key: object, call: T) -> T:
    """Adds a call to a cache, which forgets the oldest when it is full."""
    if len(calls) >= _MAX_CALLS:
        with contextlib.suppress(RuntimeError, StopIteration):  # another thread is at it
            calls.pop(next(iter(calls)), None)
    calls[key] = call
    return call


def run(job: Job) -> Any:
    key = (job.build, job.device, *job.arrays, *map(signature, job.arrays.values()), *job.options.items())
    try:
        call = _calls.get(key)
    except TypeError:  # an option is a list or an array
        key = (*key[: -len(job.options)], repr({name: _plain(value) for name, value in job.options.items()}))
        call = _calls.get(key)
    call = call or remember(_calls, key, Call(job))
    return call.on_queue(job.arrays) if job.on_queue else call.on_host(job.arrays)


def _plain(value: Any) -> Any:
    """With arrays as lists, whose text has every digit."""
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
