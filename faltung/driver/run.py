"""The operations: running one command, and printing what MIOpenDriver prints."""

import functools
import os
import shlex
import sys
import time
from dataclasses import replace
from typing import Any

import click
import numpy as np

from faltung import finder, settings
from faltung.api import runs
from faltung.driver import BASES, FAILED, OPERATIONS, commands, flags
from faltung.driver.commands import Command
from faltung.driver.verdicts import explain, verdict_line
from faltung.problem import FLOAT32, INT8, INT32, Problem
from faltung.problem.dtypes import is_integer
from faltung.runtime import get_device

# By stage: its names in timing lines, statistics, verdicts and dumps.
_NAMES = {
    "fwd": ("Forward", "fwd-conv", "Forward Convolution", "fwd_out"),
    "bwd": ("Backward Data", "bwdd-conv", "Backward Convolution Data", "bwd_din"),
    "wrw": ("Backward Weights", "bwdw-conv", "Backward Convolution Weights", "bwd_dwei"),
    "bias": ("Backward Bias", "", "Backward Convolution Bias", "bwd_db"),
}
_INPUTS = {"x": ("in_data", "in"), "w": ("weights", "wei"), "y": ("dout_data", "dout"), "bias": ("in_bias", "bias")}
_WARM_UP = ("conv", "-n", "1", "-c", "1", "-H", "16", "-W", "16", "-k", "1", "-y", "1", "-x", "1", "-F", "1")


def _statistics(stage: str, problem: Problem, time_ms: float) -> list[str]:
    rank = max(problem.rank, 2)
    outputs, taps = problem.y.spatial[-rank:], problem.filter_size[-rank:]
    read, written = sum(tensor.nbytes for tensor in problem.operands), problem.result.nbytes
    channels, filters = (problem.plain_shape(tensor)[1] for tensor in (problem.x, problem.y))
    name = f"{_NAMES[stage][1]}{'x'.join(map(str, taps))}u{problem.stride[-rank]}"
    values = [name, problem.batch, channels, *outputs, *taps, filters, problem.flops, read, written]
    values += [f"{problem.flops / time_ms / 1e6:.0f}", f"{(read + written) / time_ms / 1e6:.0f}", f"{time_ms:f}"]
    axes = "ho, wo, y, x" if rank == 2 else "do, ho, wo, z, y, x"
    header = f"name, n, c, {axes}, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs"
    return [f"stats: {header}", f"stats: {', '.join(map(str, values))}"]


def _convolution_lines(command: Command, stage: str, report: runs.Report) -> list[str]:
    title, solver, lines = f"{_NAMES[stage][0]} Conv", report.ranking.best.solver, []
    if command.is_immediate and stage != "bias":
        lines.append(f"{title} solutions available: {len(report.ranking.solutions)}")
        lines += [
            f"- id: {s.solver.id} algo: {s.solver.family:d}, time: {s.time_ms:g} ms, "
            f"ws: {s.workspace_bytes}, name: {s.solver.name}"
            for s in report.ranking.solutions
        ]
    if report.time_ms is None:
        return lines
    kernel_time = f"GPU Kernel Time {title}. Elapsed: {report.time_ms:f} ms"
    if stage == "bias":
        return [kernel_time]
    if command.flags["wall"]:
        waiting = f"Elapsed: {report.wall_ms:g} ms, Auxiliary API calls: {report.choosing_ms:g} ms (GWSS: 0)"
        lines.append(f"Wall-clock Time {title}. {waiting}")
    lines += [f"MIOpen {title}. Algorithm: {solver.family:d}, Solution: {solver!r}", f"{kernel_time} (average)"]
    return lines + _statistics(stage, report.trial.problem, report.time_ms)


def _timing_lines(command: Command, stage: str, report: runs.Report) -> list[str]:
    if command.operation == "conv":
        return _convolution_lines(command, stage, report)
    if report.time_ms is None:
        return []
    if command.operation == "gemm":
        return [f"GPU Kernel Time Gemm Elapsed: {report.time_ms:f} ms"]
    count = command.flags["iter"]
    lines = [f"Wall-clock Time Elapsed: {report.wall_ms:f} ms, for {count} iterations."] * bool(command.flags["wall"])
    lines.append(f"GPU Fused Kernel Min Time Elapsed: {report.fastest_ms:f} ms")
    return lines + [f"GPU Fused Kernel Avg Time Elapsed: {report.time_ms:f} ms, for {count} iterations."] * (count > 1)


def _verdict_lines(command: Command, stage: str, report: runs.Report) -> list[str]:
    name = {"conv": _NAMES[stage][2], "CBAInfer": "Forward Activation", "gemm": "Forward GEMM"}[command.operation]
    if command.operation != "conv" and report.passed and report.verdicts:
        error = max(verdict.rms_error for verdict in report.verdicts.values())
        return [f"{name} Verifies on CPU and GPU" + f" (err={error:f})" * (command.operation == "gemm")]
    lines = [f"{name} {verdict_line(reference, verdict)}" for reference, verdict in report.verdicts.items()]
    return lines + [f"  {line}" for line in explain(report)] + [f"{name} FAILED: {fault}" for fault in report.faults]


def _dump(stage: str, report: runs.Report) -> list[str]:
    trial, result, name = report.trial, report.trial.problem.result, _NAMES[stage][3]
    inputs = {} if stage == "bias" else trial.inputs
    arrays = {_INPUTS[buffer][1]: storage for buffer, storage in inputs.items() if buffer in _INPUTS}
    results = {"gpu": trial.result()}
    if runs.DEVICE in report.verdicts:
        results["gpu_ref"] = trial.device_reference().astype(result.dtype)
    if runs.HOST in report.verdicts:
        results["cpu"] = trial.cpu_reference.astype(INT32 if is_integer(result.dtype) else FLOAT32)
    arrays |= {f"{name}_{source}": array.transpose(result.order) for source, array in results.items()}
    for stem, array in arrays.items():
        np.ascontiguousarray(array).tofile(f"dump_{stem}.bin")
    return [f"Wrote output to file dump_{stem}.bin" for stem in arrays]


def _preamble(command: Command) -> list[str]:
    values, lines = command.flags, [f"PRNG seed: {runs.seed()}"]
    problem = next(iter(command.problems.values()))
    if command.operation == "CBAInfer":
        parts = [
            "Convolution",
            *["Bias"] * (values["fusion_mode"] != 5),
            *["Activation"] * (values["fusion_mode"] != 6),
        ]
        lines.append(f"Running fusion: {'+'.join(parts)}")
    if problem.dtype == INT8 and not values["forw"]:
        lines.append("Int8 Backward Convolution is not supported")
    if values["wall"] and not values["time"]:
        lines.append(f"Info: '--wall {values['wall']}' is ignored because '--time' is not set")
    if values["time"]:
        device = get_device().hardware
        lines.append(f"Timestamp: {time.strftime('%F %T %Z')}; Driver: {device.driver}; GPU Model: {device.name}")
    if values["time"] and values["wall"] == 2:
        report = runs.run_problem(
            commands.parse(_WARM_UP).problems["fwd"], get_device(), runs.RunOptions(immediate=True)
        )
        algorithm = report.ranking.best.solver.family
        lines.append(f"Warm-up: Wall-clock Total Time: {report.choosing_ms:g} ms, Find Algorithm: {algorithm:d}")
    return lines


def _run(base: str, **values: Any) -> None:
    command = commands.from_flags(base, values)
    if values.get("tuning_policy"):
        os.environ["FALTUNG_FIND_ENFORCE"] = str(values["tuning_policy"])
        settings.reload()
    files = {buffer: values[flag] for buffer, (flag, _) in _INPUTS.items() if values.get(flag)}
    options = runs.RunOptions(
        finder.Request(tune=bool(values["search"]), solver=command.solver),
        immediate=command.is_immediate and not values["search"],
        iterations=values["iter"] if values["time"] else 0,
        references=runs.references() if values["verify"] else (),
        files=files,
        cache=values.get("verification_cache"),
        guarded=bool(values.get("gpubuffer_check")),
    )
    click.echo(f"MIOpenDriver {shlex.join([base, *click.get_current_context().meta['words']])}")
    click.echo("\n".join(_preamble(command)))
    passed, delayed = True, list[str]()
    for stage, problem in command.problems.items():
        of_bias = replace(options, request=finder.Request(), files={k: v for k, v in files.items() if k == "y"})
        report = runs.run_problem(problem, get_device(), of_bias if stage == "bias" else options)
        lines = [
            f"Read data from input file {files[t.buffer]}"
            for t in problem.inputs
            if t.buffer in files and stage != "bias"
        ]
        lines += _timing_lines(command, stage, report) + (_dump(stage, report) if values.get("dump_output") else [])
        (lines if stage == "fwd" else delayed).extend(_verdict_lines(command, stage, report))
        for line in lines:
            click.echo(line)
        passed &= report.passed
        del report  # frees its buffers before the next stage takes its own
    for line in delayed:
        click.echo(line)
    sys.exit(0 if passed else FAILED)


class _Operation(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        return super().parse_args(ctx, args)


def command_for(base: str) -> click.Command:
    operation = BASES[base][0]
    text = f"{OPERATIONS['conv'][1]} Every flag takes one value." if operation == "conv" else OPERATIONS[operation][1]
    return _Operation(base, params=flags.options(operation), callback=functools.partial(_run, base), help=text)
