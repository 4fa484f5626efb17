"""faltung.torch against PyTorch's own convolutions, on each kind of device that both have."""

import copy
import pickle
from concurrent import futures

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import faltung.torch
from faltung import FaltungError, perfdb, settings
from faltung.torch import operators
from faltung.torch.threads import with_threads_asleep

F = nn.functional
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def where(request, monkeypatch):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("runs where there is no GPU")
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def normal(where, *shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=where, requires_grad=True)


CALLS = {
    "conv1d": ((4, 11), (6, 2, 4), dict(padding="same", dilation=3, groups=2)),
    "conv2d": ((2, 4, 7, 8), (6, 4, 3, 2), dict(stride=(2, 1), padding=1)),
    "conv3d": ((1, 2, 4, 5, 4), (6, 2, 2, 3, 1), dict(padding="valid")),
    "conv_transpose1d": ((2, 4, 5), (4, 6, 3), dict(stride=2, output_padding=1)),
    "conv_transpose2d": ((2, 4, 3, 4), (4, 3, 3, 3), dict(stride=2, padding=1, groups=2)),
    "conv_transpose3d": ((4, 2, 3, 2), (4, 6, 2, 2, 2), dict(dilation=2)),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("name", CALLS)
def test_functions_match_pytorchs(name, where):
    x_shape, w_shape, options = CALLS[name]
    inputs = normal(where, *x_shape), normal(where, *w_shape), normal(where, 6)
    ours, theirs = (getattr(module, name)(*inputs, **options) for module in (faltung.torch, F))
    dy = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, dy) for y in (ours, theirs)), atol=1e-4, rtol=1e-5)


def test_gradients_to_the_second_order(where):
    inputs = [normal(where, *shape, dtype=torch.float64) for shape in ((1, 2, 4, 3), (2, 2, 2, 2), (2,))]
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda *tensors: faltung.torch.conv2d(*tensors, stride=(2, 1), padding=1), inputs)


def test_opcheck(where):
    x, w, dy = normal(where, 2, 4, 7, 8), normal(where, 6, 4, 3, 2), normal(where, 2, 6, 4, 9)
    geometry = ([2, 1], [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    for operator, arguments in (
        (operators.convolution, (x, w, normal(where, 6))),
        (operators.data_gradient, (dy, w, list(x.shape), False)),
        (operators.weight_gradient, (x, dy, list(w.shape), False)),
    ):
        assert set(torch.library.opcheck(operator, (*arguments, *geometry)).values()) == {"SUCCESS"}


def _network(where):
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.Conv2d(16, 16, 3, 2, 1, groups=16, bias=False),
        nn.Tanh(),
        nn.ConvTranspose2d(16, 3, 2, 2),
    ).to(where)


def _pair(where):
    theirs = _network(where)
    ours = copy.deepcopy(theirs)
    assert faltung.torch.accelerate(ours).accelerated == ["0", "3", "5"]
    return ours, theirs


def test_fifty_steps_follow_pytorchs_loss(where):
    x, curves = torch.randn(4, 3, 12, 12, device=where), []
    for model in _pair(where):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9), []
        for _ in range(50):
            optimiser.zero_grad()
            losses.append(F.mse_loss(model(x), x))
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses).detach())
    assert curves[0][-1] < 0.6 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)


def test_autocast_and_channels_last(where):
    x = torch.randn(4, 3, 12, 12, device=where).to(memory_format=torch.channels_last)
    with torch.autocast(where, torch.bfloat16):
        ours, theirs = (model.to(memory_format=torch.channels_last)(x) for model in _pair(where))
    assert (ours.dtype, ours.stride()) == (torch.bfloat16, theirs.stride())
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)


def _gradients_under_autocast(model, x, order):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = model(x).float().square().mean()
    if order == 2:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return torch.autograd.grad(loss, model.weight)[0]


@pytest.mark.parametrize("order", [1, 2])
def test_autocast_gives_float32_parameters_their_gradients(order, where):
    theirs, x = nn.Conv2d(8, 16, 3).to(where), normal(where, 16, 8, 30, 30)
    ours = copy.deepcopy(theirs)
    faltung.torch.accelerate(ours)
    for _ in range(2):  # the second time, from what was prepared
        got, expected = (_gradients_under_autocast(model, x, order) for model in (ours, theirs))
        torch.testing.assert_close(got, expected, atol=0.02 * float(expected.abs().max()), rtol=0)


def test_calls_of_other_threads_and_of_odd_tensors_are_right(where):
    x, w = normal(where, 2, 4, 7, 8), normal(where, 6, 4, 3, 2)
    with futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: faltung.torch.conv2d(x, w, stride=[1, 1]), range(4)))
    results.append(-faltung.torch.conv2d(torch._neg_view(x), w))
    with torch.inference_mode():
        results.append(faltung.torch.conv2d(x.clone(), w))
    for y in results:
        torch.testing.assert_close(y, F.conv2d(x, w))
    assert faltung.torch.conv2d(x[:0], w).shape == (0, 6, 5, 7)


def test_a_repeated_call_notices_all_that_has_changed(where):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

        @classmethod
        def ignore_compile_internals(cls):
            return True  # which hides it from torch.compile's guards, as any mode is in a GPU's backward thread

    def both(x, w):
        results = []
        for module in faltung.torch, F:
            y = module.conv2d(x, w)
            wanted = [tensor for tensor in (x, w) if tensor.requires_grad]
            for dy in torch.ones_like(y), torch.ones_like(y[:1]).expand_as(y):
                results.append((y, torch.autograd.grad(y, wanted, dy, retain_graph=True)))
        torch.testing.assert_close(
            results[:2], results[2:], atol=0.2 if torch.is_autocast_enabled(where) else 1e-4, rtol=0.01
        )

    x, w, seen = normal(where, 2, 4, 3, 3), normal(where, 2, 4, 3, 3), []
    for pair in (x, w), (x.detach(), w), (x, w.detach()), (x, x), (x.mT, w), (normal(where, 73)[1:].view_as(x), w):
        both(*pair)
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(where, dtype):
            both(x.bfloat16(), w)
    with pytest.raises(FaltungError, match="one real floating-point type"):
        faltung.torch.conv2d(x.bfloat16(), w)
    with pytest.raises(FaltungError, match="1-D convolution"):
        faltung.torch.conv1d(x, w)
    y = faltung.torch.conv2d(x, w)
    with Seen():
        faltung.torch.conv2d(x, w)
        y.backward(torch.ones_like(y))
    assert {operators.convolution, *operators.GRADIENTS} <= set(seen)


def test_layers_that_differ_only_in_their_bias_keep_their_own_calls(where):
    x, w, bias = normal(where, 2, 4, 5, 5), normal(where, 3, 4, 3, 3), normal(where, 3)
    for given in (x, w), (x, w, bias), (x, w), (x, w, bias.detach()), (x, w, bias):
        wanted = [tensor for tensor in given if tensor.requires_grad]
        results = (module.conv2d(*given) for module in (faltung.torch, F))
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), wanted)) for y in results), atol=1e-4, rtol=1e-4)


def test_inference_mode_gives_the_same_results_and_training_goes_on(where):
    x, w, bias = normal(where, 2, 4, 5, 5), normal(where, 3, 4, 3, 3), normal(where, 3)
    for autocast in False, True:
        with torch.autocast(where, torch.bfloat16, enabled=autocast):
            with torch.inference_mode():
                inferred = [faltung.torch.conv2d(x, w, bias) for _ in range(2)]
            trained = faltung.torch.conv2d(x, w, bias)
        assert all(torch.equal(y, trained) and not y.requires_grad for y in inferred)
        assert trained.grad_fn is not None


def test_pruned_weights_are_used(where):
    pair, x = _pair(where), torch.randn(4, 3, 12, 12, device=where)
    for model in pair:
        prune.l1_unstructured(model[0], "weight", 0.5)
    torch.testing.assert_close(*(model(x) for model in pair))


def test_pytorchs_threads_work_again_after_a_failed_call():
    with pytest.raises(ZeroDivisionError):
        with_threads_asleep(lambda: 1 / 0)
    assert torch.ones(2**20).sum() == 2**20


def test_compile_takes_the_whole_graph(where):
    (ours, theirs), x = _pair(where), torch.randn(4, 3, 12, 12, device=where)
    for model in torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs:
        F.mse_loss(model(x), x).backward()
    torch.testing.assert_close(ours[3].weight.grad, theirs[3].weight.grad)


def test_accelerate_keeps_the_model_and_reports_what_it_leaves(where):
    class Odd(nn.Conv2d):
        pass

    model, calls = _network(where), []
    state = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    faltung.torch.accelerate(model)
    assert type(pickle.loads(pickle.dumps(model))[0]) is type(model[0])
    model[0].register_forward_hook(lambda *_: calls.append(1))
    model(torch.randn(4, 3, 12, 12, device=where))
    assert (calls, {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}) == ([1], state)
    report = faltung.torch.accelerate(nn.Sequential(Odd(1, 1, 1), nn.Conv1d(1, 1, 1, dtype=torch.complex64)))
    assert "0: Odd is a subclass" in str(report)
    assert "complex64" in report.left["1"]


def test_tune_stores_the_models_problems_and_changes_nothing(where):
    model = nn.Sequential(nn.Conv2d(8, 8, 2), nn.BatchNorm2d(8)).to(where)
    x, before = torch.randn(2, 8, 10, 10, device=where), copy.deepcopy(model.state_dict())
    with pytest.raises(FaltungError, match="accelerate"):
        faltung.torch.tune(model, x)
    faltung.torch.accelerate(model)
    rankings = faltung.torch.tune(model, x, seconds=0)
    assert [str(ranking.problem.direction) for ranking in rankings] == ["fwd", "wrw"]
    assert (len(perfdb.all_records()), model[0].weight.grad) == (2, None)
    torch.testing.assert_close(model.state_dict(), before)


def test_mixed_types_are_named(where):
    with pytest.raises(FaltungError, match=r"x is torch.float32 .* w is torch.float16"):
        faltung.torch.conv1d(normal(where, 1, 2, 3), normal(where, 1, 2, 3).half())


@cuda
def test_the_tf32_switch_is_followed(monkeypatch, caplog):
    for allowed in False, True, False:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        caplog.clear()
        with caplog.at_level("INFO", "faltung.commands"):
            faltung.torch.conv2d(normal("cuda", 2, 64, 8, 8), normal("cuda", 64, 64, 1, 1))
        assert ("-M 0" in caplog.text) == allowed


@cuda
def test_graphs_and_streams_keep_their_own_tensors():
    x, w = torch.randn(9, 64, 14, 14, device="cuda").half(), torch.randn(64, 64, 3, 3, device="cuda").half() / 24
    faltung.torch.conv2d(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = faltung.torch.conv2d(x, w)
    settings.reload()
    x.normal_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        unaligned = faltung.torch.conv2d(x.view(-1)[1:-12543].view(8, 64, 14, 14), w)
    graph.replay()
    torch.cuda.synchronize()
    torch.testing.assert_close(y, F.conv2d(x, w), atol=4e-3, rtol=2e-3)
    torch.testing.assert_close(
        unaligned, F.conv2d(x.view(-1)[1:-12543].view(8, 64, 14, 14).clone(), w), atol=4e-3, rtol=2e-3
    )
