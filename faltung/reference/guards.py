"""Catching accesses outside a plan's buffers, with guard bytes round each."""

import numpy as np

from faltung.problem.dtypes import Array
from faltung.reference.trial import Trial
from faltung.runtime import Executable
from faltung.runtime.device import POISON

GUARD_BYTES = 4096  # a multiple of every device's alignment


def stray_accesses(trial: Trial, executable: Executable) -> list[str]:
    """Run again between guards of NaN, after `trial.run`, and describe what went wrong.

    A write shows in a guard, an input or a gap of the result. A read shows if it changes the result.
    """
    device, result, faults = trial.device, trial.problem.result, []
    result_bytes = result.span.stop * result.dtype.itemsize
    written = {result.buffer: result_bytes, **executable.plan.scratch_bytes}
    contents = {name: np.full(nbytes, POISON, np.uint8) for name, nbytes in written.items()}
    contents |= {tensor.buffer: trial.inputs[tensor.buffer].view(np.uint8) for tensor in trial.problem.inputs}
    before = {name: np.pad(content, GUARD_BYTES, constant_values=POISON) for name, content in contents.items()}
    wholes = {name: device.upload(content) for name, content in before.items()}
    executable({name: device.part(whole, GUARD_BYTES, contents[name].size) for name, whole in wholes.items()})

    for name, expected in before.items():
        after: Array = device.download(wholes[name], expected.dtype, expected.size)
        inside = after[GUARD_BYTES:-GUARD_BYTES]
        if name == result.buffer and result.size:
            if result.view(inside).tobytes() != trial.result().tobytes():
                faults.append("the result differs between two runs, so it depends on a race or on other memory")
            result.view(inside)[...] = result.view(contents[name])
        elif name in written:
            inside[:] = POISON
        if (changed := np.flatnonzero(after != expected)).size:
            faults.append(f"{changed.size} stray bytes were written, from byte {changed[0] - GUARD_BYTES} of {name} on")
    return faults
