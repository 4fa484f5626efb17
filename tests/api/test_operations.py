"""The operations on NumPy arrays, with the inputs on which other libraries have failed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import python, torch_results

import faltung
from faltung import finder
from faltung.problem import BFLOAT16

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype="f4"):
    return RANDOM.standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(
        actual.astype("f8"), expected, tolerance, tolerance * np.abs(expected).std(), strict=True
    )


def test_broadcast_weights():
    assert faltung.conv(np.ones((1, 1, 3)), np.broadcast_to(1.0, (1, 1, 2))).tolist() == [[[2, 2]]]


def test_out_may_be_a_view_whose_gaps_survive():
    x, w, big = normal(2, 3, 4, 12), normal(5, 3, 1, 5), np.full((2, 5, 4, 11), 7, "f4")
    assert faltung.conv(x, w, out=big[..., :8]).base is big
    assert_close(big[..., :8], torch_results(x, w))
    assert (big[..., 8:] == 7).all()


def test_dilation_spreads_the_taps_and_no_further():
    assert faltung.output_shape((1, 1, 8, 8), (1, 1, 3, 3), dilation=2) == (1, 1, 4, 4)


@pytest.mark.parametrize(("taps", "dilation", "size"), [(1, 1, 4), (3, 2, 2)])
def test_pixels_that_no_tap_reaches_are_zero(taps, dilation, size):
    out = np.full((2, 8, 8, 8), np.nan, "f4")
    faltung.conv_backward_data(normal(2, 8, size, size), normal(8, 8, taps, taps), out.shape, 2, 0, dilation, out=out)
    assert (out[:, :, 1::2] == 0).all()
    assert (out[:, :, ::2, ::2] != 0).all()


def test_beta_zero_never_reads_the_residual():
    x, w = normal(1, 5, 7, 9), normal(3, 5, 3, 3)
    assert_close(faltung.conv(x, w, residual=np.full((1, 3, 5, 7), np.nan, "f4"), beta=0), torch_results(x, w))


def test_float32_means_float32():
    x, w = np.full((8, 64, 16, 16), 2077, "f4"), np.eye(128, 64, dtype="f4")[:, :, None, None]
    assert (faltung.conv(x, w)[:, :64] == 2077).all()


def test_partial_sums_of_a_bfloat16_gradient_are_rounded_once():
    x, dy = (normal(8, 16, 16, 16, 16, dtype=BFLOAT16) for _ in range(2))
    exact = np.einsum("ndhwk,ndhwc->kc", dy.astype("f8"), x.astype("f8"), optimize=True)
    dw = faltung.conv_backward_weights(x, dy, (16, 1, 1, 1, 16), layout="NDHWC")
    np.testing.assert_allclose(dw.astype("f8").reshape(16, 16), exact, 2**-8, 2**-12 * 181)


def test_a_million_terms_keep_their_accuracy_with_no_workspace():
    x, dy = normal(4, 4, 2**18), normal(4, 4, 2**18)
    dw = faltung.conv_backward_weights(x, dy, (4, 4, 1), workspace_limit=0)[..., 0]
    assert np.abs(dw - np.einsum("nkw,ncw->kc", dy.astype("f8"), x.astype("f8"))).max() < 1.2e-5 * 2**10


def test_repeated_runs_give_the_same_bits():
    x, w, options = normal(8, 64, 16, 16), normal(64, 64, 3, 3), dict(padding=2, dilation=2)
    for run in (
        lambda: faltung.conv(x, w, **options),
        lambda: faltung.conv_backward_data(x, w, x.shape, **options),
        lambda: faltung.conv_backward_weights(x, x, w.shape, **options),
    ):
        assert len({run().tobytes() for _ in range(4)}) == 1


def test_int8_scales_first_rounds_to_even_and_saturates_last():
    x = np.array([-74, 127, -128, 5, 7], np.int8).reshape(1, 1, 5)
    w = np.array([2, 1, 4], np.int8).reshape(3, 1, 1)
    assert faltung.conv(x, w, alpha=0.5, out_dtype=np.int8)[0].tolist() == [
        [-74, 127, -128, 5, 7],
        [-37, 64, -64, 2, 4],
        [-128, 127, -128, 10, 14],
    ]


@pytest.mark.parametrize("groups", [1, 16])
def test_int8_saturates_far_out_and_takes_nan_as_zero(groups):
    bias = np.array(
        [
            np.nan,
            np.inf,
            -np.inf,
            1e30,
            -1e30,
            2**32,
            -(2**32),
            2**31,
            126.5,
            127.5,
            -128.5,
            -127.5,
            0.5,
            1.5,
            -0.5,
            -2.5,
        ],
        "f4",
    )
    x, w = np.zeros((2, 4, 4, 16), np.int8), np.zeros((16, 3, 3, 16 // groups), np.int8)
    options = dict(bias=bias, groups=groups, out_dtype=np.int8, layout="NHWC")
    for solution in faltung.find(x, w, **options).solutions:
        y = faltung.conv(x, w, solver=solution.solver, **options).reshape(-1, 16)
        assert y.tolist() == [[0, 127, -128, 127, -128, 127, -128, 127, 126, 127, -128, -128, 0, 2, 0, -2]] * 8


def test_int8_is_exact_over_its_whole_range():
    x, w = (RANDOM.integers(-128, 128, shape).astype(np.int8) for shape in ((32, 28, 28, 64), (128, 3, 3, 64)))
    exact = np.moveaxis(torch_results(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), stride=2, padding=1), 1, -1)
    residual, options = (
        RANDOM.integers(-(2**24), 2**24, exact.shape).astype(np.int32),
        dict(stride=2, padding=1, layout="NHWC"),
    )
    np.testing.assert_array_equal(faltung.conv(x, w, **options), exact.astype(np.int32), strict=True)
    fused = faltung.conv(x, w, alpha=3, beta=-5, residual=residual, **options)
    np.testing.assert_array_equal(fused, 3 * exact - 5.0 * residual)


def test_an_empty_batch():
    x, w = np.zeros((0, 3, 3, 3), "f4"), normal(3, 3, 3, 3)
    y = faltung.conv(x, w)
    assert (y.shape, faltung.conv_backward_data(y, w, x.shape).shape) == ((0, 3, 1, 1), x.shape)
    np.testing.assert_array_equal(faltung.conv_backward_weights(x, y, w.shape), np.zeros_like(w))
    assert faltung.conv_backward_bias(y).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("taps", "padding", "pair"), [(100, "same", (49, 50)), (4, ((3, 0),), (3, 0)), (1, "valid", (0, 0))]
)
def test_uneven_padding_keeps_the_length(taps, padding, pair):
    x, w = normal(2, 2048), normal(3, 2, taps)
    assert_close(faltung.conv(x, w, padding=padding), torch_results(x[None], w, padding=[pair])[0])


def test_the_result_follows_the_inputs_memory_order():
    x, w = normal(2, 6, 7, 8), normal(4, 8, 3, 3)
    assert faltung.conv(x.transpose(0, 3, 1, 2), w).transpose(0, 2, 3, 1).flags.c_contiguous
    assert faltung.conv(x.transpose(0, 3, 1, 2).copy(), w).flags.c_contiguous
    mixed = faltung.conv(x, w, layout=("NHWC", "NCHW", "CHWN"))
    assert mixed.flags.c_contiguous
    assert_close(mixed.transpose(3, 0, 1, 2), torch_results(x.transpose(0, 3, 1, 2), w))


def test_changed_weights_are_seen_by_a_call_but_not_by_a_plan():
    x, w = normal(1, 64, 12, 12), normal(64, 64, 3, 3)
    planned, before = faltung.plan(x, w, solver="winograd_2x2"), faltung.conv(x, w, solver="winograd_2x2")
    w *= 2
    np.testing.assert_array_equal(faltung.conv(x, w, solver="winograd_2x2"), 2 * before)
    for _ in range(2):
        np.testing.assert_array_equal(planned(x), before)
    assert_close(planned(x[:, :, :7]), before[:, :, :5].astype("f8"))
    assert "#define MATRIX_H" in planned.source


def test_the_bias_gradient():
    dy = normal(3, 5, 6, 7)
    assert_close(faltung.conv_backward_bias(dy), dy.sum((0, 2, 3), "f8"))
    assert_close(faltung.conv_backward_bias(dy, layout="NHWC"), dy.sum((0, 1, 2), "f8"))


def test_bfloat16_matmul_gives_float32():
    a, b = normal(16, 32, 128, dtype=BFLOAT16), normal(16, 128, 64, dtype=BFLOAT16)
    c = faltung.matmul(a, b, out_dtype=np.float32)
    assert c.dtype == np.float32
    assert_close(c, a.astype("f8") @ b.astype("f8"), 1e-5)


@pytest.mark.parametrize(("a_shape", "b_shape"), [((9, 5), (7, 9)), ((2, 3, 9, 5), (3, 7, 9)), ((0, 9, 5), (7, 9))])
def test_matmul_takes_transposed_and_broadcast_operands(a_shape, b_shape):
    a, b, bias = normal(*a_shape).swapaxes(-1, -2), normal(*b_shape).swapaxes(-1, -2), normal(7)
    np.testing.assert_allclose(faltung.matmul(a, b, bias=bias), a @ b + bias, atol=1e-5, strict=True)


@pytest.mark.parametrize("solver", ["implicit_gemm", "winograd_4x4"])
def test_infinity_and_nan_are_not_lost(solver):
    x, w = normal(2, 8, 16, 16), normal(8, 8, 3, 3)
    x[0, 3, 2, 2], x[0, 0, 13, 13] = np.inf, np.nan
    y = faltung.conv(x, w, padding=1, solver=solver)
    assert not np.isfinite(y[0, :, 1:4, 1:4]).any()
    assert np.isnan(y[0, :, 12:15, 12:15]).all()
    assert np.isfinite(y[1]).all()


def test_threads_share_a_device():
    w, inputs = normal(16, 16, 3, 3), [normal(1, 16, 8 + i % 3, 9) for i in range(48)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: faltung.conv(x, w, solver="winograd_2x2"), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, torch_results(x, w))


X, W = np.ones((2, 64, 8, 8), "f4"), np.ones((128, 64, 3, 3), "f4")


@pytest.mark.parametrize(
    ("arguments", "keywords", "kind", "message"),
    [
        ((X, W[:, :32]), {"groups": 4}, ValueError, r"shape \(128, 16, 3, 3\), or use groups=2"),
        ((X, W.astype("f2")), {}, TypeError, "x has type float32, but w has type float16"),
        ((X, W, np.ones(128)), {}, TypeError, "bias has type float64"),
        ((X, W, np.ones(5, "f4")), {}, ValueError, r"bias has shape \(5,\).*\(128,\)"),
        ((X.astype("u1"), W.astype("u1")), {}, TypeError, "uint8"),
        ((X[:, :, :2], W), {}, ValueError, "leave no output"),
        ((X, W), {"stride": 0}, ValueError, "stride holds 0"),
        ((X, W), {"stride": (1, 2, 3)}, ValueError, "one value or 2"),
        ((X, W), {"padding": 1.5}, TypeError, "integers"),
        ((X, W), {"layout": "NDHWC"}, ValueError, "2-D convolution needs"),
        ((X, W), {"activation": "swish"}, ValueError, "Use one of"),
        ((X, W), {"strides": 2}, TypeError, "no keyword 'strides'"),
        ((X, W), {"out": X}, ValueError, "the result has shape"),
        ((X, W[:64]), {"out": X, "padding": 1}, ValueError, "out overlaps x"),
        ((X, W), {"residual": np.ones(6, "f4")}, ValueError, "residual has shape"),
        ((X, W), {"solver": "winograd_2x2", "stride": 2}, RuntimeError, "winograd_2x2: stride: needs"),
        ((X, W), {"device": "no such device"}, RuntimeError, "No device matches"),
        ((np.ma.array(X), W), {}, TypeError, "masked"),
        ((None, W), {}, TypeError, "x has type object"),
    ],
)
def test_errors_name_the_values_and_the_way_out(arguments, keywords, kind, message):
    with pytest.raises(faltung.FaltungError, match=message) as caught:
        faltung.conv(*arguments, **keywords)
    assert isinstance(caught.value, kind)


def test_check_numerics_names_the_tensor(set_variables):
    set_variables(MIOPEN_CHECK_NUMERICS="0x04")
    with pytest.raises(faltung.NumericsError, match="input x: 1 NaN"):
        faltung.conv(np.array([[1, np.nan, 3]], "f4"), np.ones((1, 1, 2), "f4"))


def test_importing_touches_no_driver():
    assert python("import faltung, sys; print('pyopencl' in sys.modules)").stdout.strip() == "False"


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_float32_is_accurate_at_extreme_sizes(size, device):
    x, w = normal(2, 64, 10, 10) * np.float32(size), normal(64, 64, 3, 3)
    for solution in finder.immediate(faltung.plan(x, w).problem, device.info).solutions:
        assert_close(faltung.conv(x, w, solver=solution.solver) / np.float32(size), torch_results(x, w) / size, 5e-5)
