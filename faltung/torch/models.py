"""Whole models: routing their convolutions through Faltung, and tuning them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from faltung import finder
from faltung.errors import ArgumentError, FaltungError
from faltung.problem import Problem
from faltung.runtime import Device
from faltung.torch import tensors
from faltung.torch.functional import convolve


def _can_run(x: torch.Tensor) -> bool:
    """A model may be moved or converted after it was accelerated."""
    return (x.is_cuda or x.is_cpu) and x.dtype in tensors.DTYPES


class _Plain:
    def forward(self: Any, input: torch.Tensor) -> Any:
        own = self._parameters  # as attributes, they take a tenth of the call's time to find
        if "weight" in own and "bias" in own:
            return self._conv_forward(input, own["weight"], own["bias"])
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        if not _can_run(input):
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return convolve(input, weight, bias, weight.dim() - 2, self.stride, padding, self.dilation, self.groups, None)


class _Transposed:
    def forward(self: Any, input: torch.Tensor, output_size: list[int] | None = None) -> Any:
        if not _can_run(input):
            return super().forward(input, output_size)  # type: ignore[misc]
        rank, geometry = len(self.kernel_size), (self.stride, self.padding)
        extra = self._output_padding(input, output_size, *geometry, self.kernel_size, rank, self.dilation)
        return convolve(input, self.weight, self.bias, rank, *geometry, self.dilation, self.groups, tuple(extra))


class Conv1d(_Plain, nn.Conv1d): ...


class Conv2d(_Plain, nn.Conv2d): ...


class Conv3d(_Plain, nn.Conv3d): ...


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d): ...


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d): ...


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d): ...


_OURS = (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
_REPLACEMENTS = {known: ours for ours in _OURS for known in (ours, ours.__bases__[1])}


@dataclass
class Report:
    """The layers by name: those that Faltung runs, and those left to PyTorch, each with the reason."""

    accelerated: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        heading = f"{len(self.accelerated)} convolutions run on Faltung, and {len(self.left)} stay on PyTorch."
        return heading + "".join(f"\n  {name}: {why}" for name, why in self.left.items())


def _obstacle(layer: Any) -> str | None:
    if type(layer) not in _REPLACEMENTS:
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    if layer.weight.dtype not in tensors.DTYPES:
        return f"its weights have type {layer.weight.dtype}"
    try:
        tensors.device_for(layer.weight.device)
    except FaltungError as error:
        return str(error)
    return None


def accelerate(model: nn.Module) -> Report:
    """Route the model's convolution layers through Faltung, in place. Only their class changes."""
    report = Report()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            if why := _obstacle(layer):
                report.left[name] = why
            else:
                layer.__class__ = _REPLACEMENTS[type(layer)]
                report.accelerated.append(name)
    return report


def _problems_of(model: nn.Module, arguments: tuple[Any, ...]) -> dict[Problem, Device]:
    seen: dict[Problem, Device] = {}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}  # batch norm updates these, not its own
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    tensors.observers.append(seen.__setitem__)
    try:
        with torch.random.fork_rng(gpus):
            leaves = pytree.tree_leaves(torch.func.functional_call(model, buffers, arguments))
            outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
            if model.training and outputs:
                sources = [
                    t for t in (*model.parameters(), *arguments) if isinstance(t, torch.Tensor) and t.requires_grad
                ]
                torch.autograd.grad(outputs, sources, list(map(torch.ones_like, outputs)), allow_unused=True)
    finally:
        tensors.observers.remove(seen.__setitem__)
    return seen


def tune(model: nn.Module, example: Any, seconds: float | None = None) -> list[finder.Ranking]:
    """Tune the problems that an accelerated model meets on `example`, an input or a tuple of them, and store them.

    In training mode that includes the gradients. Call it under the autocast that the model will run in. `seconds` is
    for each problem. The model's parameters, gradients and buffers are left as they are.
    """
    seen = _problems_of(model, example if isinstance(example, tuple) else (example,))
    if not seen:
        raise ArgumentError("The model ran no convolution on Faltung. Call faltung.torch.accelerate on it first.")
    request, rankings = finder.Request(tune=True, seconds=seconds), []
    for device in dict.fromkeys(seen.values()):
        problems = [problem for problem in seen if seen[problem] is device]
        rankings += [
            finder.find(problem, device, request) for problem in finder.compiled_ahead(problems, device, tune=True)
        ]
    return rankings
