"""Training steps of timm's models, on Faltung's layers beside cuDNN's: python -m benchmarks.models --help"""

import copy
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import timm
import torch
from tabulate import tabulate

import faltung.torch

MODELS = ("resnet50", "resnext50_32x4d", "mobilenetv2_100", "efficientnet_b0", "convnext_tiny", "regnety_080")
FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
_STEPS, _ROUNDS = 2, 15


def _step(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], float]:
    optimiser, labels = torch.optim.SGD(model.parameters(), 1e-4), torch.arange(len(x), device=x.device)

    def steps() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_STEPS):
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(x), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / _STEPS

    steps()
    return steps


def _device_ms(side: str, steps: Callable[[], float]) -> dict[str, float]:
    """Of all kernels, and of the forward operator and its backward node, with the bias but not autocast's copies."""
    with torch.profiler.profile() as profile:
        steps()
    wanted = ("aten::convolution", "ConvolutionBackward0", "FaltungConvolution")
    events = [e for e in profile.events() or () if e.name.startswith(wanted) and e.name != "aten::convolution_backward"]
    found = set(map(id, events))
    outermost = [event for event in events if id(event.cpu_parent) not in found]
    copies = [child for event in outermost for child in event.cpu_children if child.name == "aten::to"]
    in_convolutions = sum(e.device_time_total for e in outermost) - sum(e.device_time_total for e in copies)
    in_all = sum(kernel.duration for event in profile.events() or () for kernel in event.kernels)
    return {f"{side} convolutions": in_convolutions / 1e3 / _STEPS, f"{side} kernels": in_all / 1e3 / _STEPS}


def _step_ms(sides: list[Callable[[], float]]) -> dict[str, float]:
    rounds = [[side() for side in sides] for _ in range(_ROUNDS)]
    return dict(zip(("peer step", "our step"), map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _warmed_up(
    name: str, layout: str, batch: int, seconds: float | None
) -> tuple[dict[str, Any], list[Callable[[], float]]]:
    theirs: Any = timm.create_model(name).cuda()
    theirs = theirs.to(memory_format=FORMATS[layout])
    ours, x = copy.deepcopy(theirs), torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=FORMATS[layout])
    report = faltung.torch.accelerate(ours)
    if seconds is not None:
        with torch.autocast("cuda", torch.bfloat16):
            faltung.torch.tune(ours, x, seconds)
    sides = [_step(model, x) for model in (theirs, ours)]
    return {"model": name, "layout": layout, "left": len(report.left)}, sides


@click.command()
@click.argument("names", nargs=-1)
@click.option("--layout", "layouts", multiple=True, type=click.Choice(list(FORMATS)), default=list(FORMATS))
@click.option("--batch", default=128, show_default=True)
@click.option("--tune", "seconds", type=float, help="Tune each problem for this many seconds first.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path))
def main(
    names: tuple[str, ...], layouts: tuple[str, ...], batch: int, seconds: float | None, json_path: Path | None
) -> None:
    """bf16 autocast, eager, with cuDNN in benchmark mode. Times are in ms."""
    torch.backends.cudnn.benchmark = True
    results = [_warmed_up(name, layout, batch, seconds) for name in names or MODELS for layout in layouts]
    for row, sides in results:
        row |= _step_ms(sides)
    for row, (theirs, ours) in results:  # last, since the profiler slows later launches
        row |= _device_ms("peer", theirs) | _device_ms("our", ours)
    rows = [row for row, _ in results]
    click.echo(f"{torch.cuda.get_device_name()}\n{tabulate(rows, headers='keys', floatfmt='.1f')}")
    if json_path:
        json_path.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
