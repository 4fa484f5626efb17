"""pyopencl arrays on the caller's own context and queue."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from support import torch_results

import faltung

X, W = (np.random.default_rng(0).standard_normal(shape).astype("f4") for shape in ((3, 8, 9, 10), (6, 8, 3, 3)))
Y = torch_results(X, W)


@pytest.fixture(scope="module")
def context(device):
    return cl.Context([device.handle])


@pytest.fixture(params=["in order", "out of order"])
def queue(request, context):
    wanted = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE * (request.param == "out of order")
    return cl.CommandQueue(context, properties=wanted & context.devices[0].queue_properties)


def test_arrays_stay_on_the_callers_queue(queue):
    x, w = cl_array.to_device(queue, X), cl_array.to_device(queue, W)
    y = faltung.conv(x[1:, ::-1], w[:, ::-1], solver="winograd_2x2")
    assert y.queue is queue
    np.testing.assert_allclose(y.get(), Y[1:], atol=1e-4)


def test_events_are_honoured_and_nothing_waits(queue, context):
    x, w = cl_array.to_device(queue, np.zeros_like(X)), cl_array.to_device(queue, W)
    faltung.conv(x, w).finish()
    gate, other = cl.UserEvent(context), cl.CommandQueue(context)
    x.add_event(cl.enqueue_copy(other, x.data, X, wait_for=[gate], is_blocking=False))
    try:
        y = faltung.conv(x, w)
        assert y.events[0].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    other.flush()
    np.testing.assert_allclose(y.get(), Y, atol=1e-4)


def test_out_may_interleave_with_an_input_but_not_overlap_it(queue):
    both = cl_array.to_device(queue, np.concatenate([X, np.zeros_like(X)], axis=1))
    w = cl_array.to_device(queue, W)
    faltung.conv(both[:, :8], w, padding=1, out=both[:, 8:14])
    np.testing.assert_allclose(both.get()[:, 8:14], torch_results(X, W, padding=1), atol=1e-4)
    np.testing.assert_array_equal(both.get()[:, :8], X)
    assert not both.get()[:, 14:].any()
    with pytest.raises(faltung.ArgumentError, match="out overlaps x"):
        faltung.conv(both[:, :8], w, padding=1, out=both[:, 7:13])


def test_a_plan_owns_its_weights(queue):
    x, w = cl_array.to_device(queue, X), cl_array.to_device(queue, W)
    planned = faltung.plan(x, w, solver="winograd_4x4")
    planned(x).finish()
    w.set(np.zeros_like(W))
    np.testing.assert_allclose(planned(x).get(), Y, atol=1e-3)
    with pytest.raises(faltung.DTypeError, match="made for pyopencl arrays"):
        planned(X)


def test_mixed_sides_and_contexts_are_refused(context, device):
    x = cl_array.to_device(cl.CommandQueue(context), X)
    with pytest.raises(faltung.DTypeError, match="but not w"):
        faltung.conv(x, W)
    with pytest.raises(faltung.ArgumentError, match="another OpenCL context"):
        faltung.conv(x, cl_array.to_device(device.queue, W))


def test_an_empty_batch(queue):
    x, w = cl_array.empty(queue, (0, 8, 9, 10), "f4"), cl_array.to_device(queue, W)
    y = faltung.conv(x, w)
    assert y.shape == (0, 6, 7, 8)
    assert not faltung.conv_backward_weights(x, y, W.shape).get().any()
