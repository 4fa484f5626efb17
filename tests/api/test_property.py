"""Random calls against PyTorch in float64, for every solver that takes them. --cases sets their number."""

import logging
import math
import random

import numpy as np
import torch
from support import torch_results

import faltung
from faltung import finder
from faltung.driver.logs import read_lines
from faltung.problem import BFLOAT16

F = torch.nn.functional
ACTIVATIONS = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "clipped_relu": F.relu6,
    "elu": F.elu,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
    "softplus": F.softplus,
    "abs": torch.abs,
}
RELATIVE = {"float64": 2.0**-50, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def pytest_generate_tests(metafunc):
    first = metafunc.config.getoption("--seed") * 10**6
    metafunc.parametrize("seed", range(first, first + metafunc.config.getoption("--cases")))


def _values(draw, shape, dtype, size=1.0):
    generator = np.random.default_rng(draw.sizes.getrandbits(32))
    if dtype == np.int8:
        return generator.integers(-128, 128, shape).astype(dtype)
    return (generator.standard_normal(shape) * size).astype(dtype)


def _disguised(draw, array):
    """The same values in other memory; or, for "broadcast", fewer values."""
    kind, axis = (
        draw.choice(["plain"] * 5 + ["last", "last", "sliced", "flipped", "broadcast", "unaligned"]),
        draw.randrange(array.ndim),
    )
    if kind == "last" and array.ndim > 2:
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
    if kind == "sliced":
        return np.repeat(array, 2, axis)[(slice(None),) * axis + (slice(1, None, 2),)]
    if kind == "flipped":
        return np.flip(np.flip(array, axis).copy(), axis)
    if kind == "broadcast" and array.size:
        return np.broadcast_to(array.take([0], axis), array.shape)
    if kind == "unaligned" and array.size:
        return np.frombuffer(b"\0" + array.tobytes(), np.uint8)[1:].view(array.dtype).reshape(array.shape)
    return array


def _layer(draw):
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2, 3, 16])
    c, k = (draw.choice([1, 1, 2, 4] if groups == 16 else [1, 2, 3, 8, 17, 64]) for _ in "ck")
    classic = rank == 2 and draw.random() < 0.3
    taps, stride, dilation = (
        [a if classic else draw.choice(b) for _ in range(rank)]
        for a, b in ((3, [1, 1, 2, 3, 5]), (1, [1, 1, 2, 3]), (1, [1, 1, 1, 2]))
    )
    padding = [
        (p, p if draw.random() < 0.7 else draw.randrange(4))
        for p in (draw.choice([0, 0, 1, 1, 3]) for _ in range(rank))
    ]
    sizes = [
        d * (t - 1) + draw.sizes.choice([1, 2, 5, 7, 8, 11, 13, 16] if rank < 3 else [1, 2, 4])
        for t, d in zip(taps, dilation, strict=True)
    ]
    options = dict(stride=stride, padding=padding, dilation=dilation, groups=groups)
    if draw.random() < 0.2:
        sizes = [size + sum(pair) for size, pair in zip(sizes, padding, strict=True)]
        options |= dict(transposed=True, output_padding=[draw.randrange(s) for s in stride])
    w_shape = (groups * c, k, *taps) if "transposed" in options else (groups * k, c, *taps)
    return (draw.sizes.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 6]), groups * c, *sizes), w_shape, options


def _epilogue(draw, sums, dtype, channel_axis, typical):
    keywords, along = {}, [-1 if axis == channel_axis else 1 for axis in range(sums.ndim)]
    floats, channels = np.float64 if dtype == np.float64 else np.float32, sums.shape[channel_axis]
    if draw.random() < 0.25:
        keywords["alpha"] = draw.choice(
            [-0.75 / typical, _disguised(draw, _values(draw, channels, floats, 1 / typical))]
        )
        sums = sums * np.reshape(keywords["alpha"], along if np.ndim(keywords["alpha"]) else ())
    if draw.random() < 0.25:
        keywords["bias"] = _disguised(draw, _values(draw, channels, floats))
        sums = sums + keywords["bias"].reshape(along)
    if draw.random() < 0.2:
        keywords |= dict(residual=_disguised(draw, _values(draw, sums.shape, floats)), beta=draw.choice([1, -0.5]))
        sums = sums + keywords["beta"] * keywords["residual"].astype("f8")
    if draw.random() < 0.25:
        keywords["activation"] = draw.choice(list(ACTIVATIONS))
        sums = ACTIVATIONS[keywords["activation"]](torch.tensor(sums)).numpy()
    return keywords, sums


def test_every_solver_agrees_with_pytorch(seed, device, caplog, request):
    draw = random.Random(seed // request.config.getoption("--alike"))
    draw.sizes = random.Random(f"sizes {seed}")
    x_shape, w_shape, options = _layer(draw)
    y_shape = faltung.output_shape(x_shape, w_shape, **options)
    which = draw.randrange(3)
    dtype = np.dtype(draw.choice([np.float32, np.float32, np.float16, BFLOAT16, np.float64] + [np.int8] * (which == 0)))
    terms = max(
        [math.prod(w_shape) // y_shape[1], math.prod(w_shape) // x_shape[1], math.prod(y_shape) // y_shape[1]][which], 1
    )
    if which == 2 and "transposed" in options:
        terms = max(math.prod(x_shape) // x_shape[1], 1)
    x, w, dy = (_disguised(draw, _values(draw, shape, dtype, terms**-0.25)) for shape in (x_shape, w_shape, y_shape))
    sums = torch_results(x, w, dy, **options)[which]
    typical = 74**2 * terms**0.5 if dtype == np.int8 else 1
    keywords, expected = _epilogue(draw, sums, dtype, 0 if which == 2 else 1, typical)
    if dtype != np.float64 and (draw.random() < 0.2 or (keywords and dtype == np.int8)):
        keywords["out_dtype"] = np.float32

    operation, arguments = [
        (faltung.conv, [x, w]),
        (faltung.conv_backward_data, [dy, w, x_shape]),
        (faltung.conv_backward_weights, [x, dy, w_shape]),
    ][which]
    if which == 0 and options.pop("transposed", False):
        operation = faltung.conv_transpose
    if draw.random() < 0.25:  # the same memory, named with the channels last
        keywords["layout"] = "N" + "DHW"[5 - x.ndim :] + "C"
        arguments = [np.moveaxis(a, 1, -1) if isinstance(a, np.ndarray) else (a[0], *a[2:], a[1]) for a in arguments]
        keywords |= {"residual": np.moveaxis(keywords["residual"], 1, -1)} if "residual" in keywords else {}
        expected = np.moveaxis(expected, 1, -1)
    options |= keywords

    problem = faltung.plan(*arguments, operation=operation, **options).problem
    solutions = finder.immediate(problem, device.info).solutions
    assert not expected.size or not solutions[0].solver.is_last_resort
    scale = max(float(np.abs(sums).max(initial=0)) / typical / 4, 1) * (typical if "alpha" not in options else 4)
    for solution in solutions:
        with caplog.at_level(logging.INFO, "faltung.commands"):
            actual = operation(*arguments, solver=solution.solver, **options)
        relative = RELATIVE.get(actual.dtype.name, 0)
        absolute = 0 if not relative else (2.0**-36 if dtype == np.float64 else 2.0**-12) * scale
        np.testing.assert_allclose(
            actual.astype("f8"), expected, relative, absolute, err_msg=str(solution.choice), strict=True
        )

    (line,) = read_lines([caplog.messages[-1]], "log")
    assert line.error is None
    (replayed,) = line.command.problems.values()
    assert replayed == problem or not all(tensor.size for tensor in (problem.x, problem.y))
