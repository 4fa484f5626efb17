"""The command line, through click's runner."""

import csv
import io
import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from support import NHWC, Planted, problem, python, wrong_border

from faltung import perfdb
from faltung.api import runs
from faltung.driver import main
from faltung.driver.logs import read_lines
from faltung.problem.command import driver_command
from faltung.reference.trial import Trial

SMALL = "conv -n 2 -c 8 -H 10 -W 10 -k 8 -y 2 -x 2"


def run(command, status=0, **options):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.output if status == 2 else result.stdout


def test_the_lines_are_miopens():
    output = run(f"convfp16 -n 2 -c 8 -H 5 -W 7 -k 16 -y 1 -x 1 {NHWC} -F 0 -t 1")
    number, patterns = r"[\d.e+-]+", [r"MIOpenDriver convfp16 -n 2 .* -t 1", "PRNG seed: 12345678", "Timestamp: .*"]
    verdicts = {}
    for title, name, verdict, read, written in (
        ("Forward", "fwd", "Forward Convolution", 1376, 2240),
        ("Backward Data", "bwdd", "Backward Convolution Data", 2496, 1120),
        ("Backward Weights", "bwdw", "Backward Convolution Weights", 3360, 256),
    ):
        verdicts[name] = [
            rf"{verdict} Verifies OK on {side} reference \({number} < 0.0005\)" for side in ("GPU", "CPU")
        ]
        patterns += [
            rf"MIOpen {title} Conv\. Algorithm: \d, Solution: \d+/\w+",
            rf"GPU Kernel Time {title} Conv\. Elapsed: \d+\.\d{{6}} ms \(average\)",
            "stats: name, n, c, ho, wo, y, x, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs",
            rf"stats: {name}-conv1x1u1, 2, 8, 5, 7, 1, 1, 16, 17920, {read}, {written}, \d+, \d+, {number}",
            *(verdicts[name] if name == "fwd" else []),
        ]
    for pattern, line in zip(patterns + verdicts["bwdd"] + verdicts["bwdw"], output.splitlines(), strict=True):
        assert re.fullmatch(pattern, line), line


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        (f"{SMALL} -b 1 -F 5 -S 0", "Backward Convolution Bias Verifies OK on CPU"),
        (f"{SMALL} -F 1 -S 85 -t 1 -w 2", "Solution: 85/ConvDirectNaiveConvFwd"),
        (f"{SMALL} -F 1 -S 0 -I CHWN -f nhwc -~ 1", "Forward Conv solutions available"),
        ("convint8 -n 1 -c 8 -H 6 -W 6 -k 4 -S 0", "Int8 Backward Convolution is not supported"),
        ("conv -_ 3 -n 1 -c 2 -! 4 -H 4 -W 4 -k 2 -# 2 -z same -F 1 -t 1 -S 0", "fwd-conv3x3x3u2, 1, 2, 1, 4, 4, 3"),
        ("CBAInfer -F 4 -n 1 -c 3 -H 8 -W 8 -k 4 -m 7 -A 0.5 -S 0", "Forward Activation Verifies on CPU and GPU"),
        ("CBAInferfp16 -J 5 -n 1 -c 3 -H 8 -W 8 -k 4 -m 6 -B 1 -G 2 -S 0", "Running fusion: Convolution+Activation"),
        ("gemm -m 9 -k 7 -n 5 -b 2 -u 1 -C 1 -A 2 -B 0.5 -t 1 -S 0", "Forward GEMM Verifies on CPU and GPU"),
        ("--version", "Faltung (version: "),
        ("solvers", "ConvDirectNaiveConvWrw"),
        ("devices --json", '"compute_units"'),
    ],
)
def test_commands_run(command, wanted):
    if command == "--version" and python("import importlib.metadata as m; m.version('faltung')").returncode:
        pytest.skip("the package is not installed")
    assert wanted in run(command)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("conv -n abc", "'abc' is not a valid integer"),
        ("conv --batchsiz 3", "Did you mean"),
        ("convfp61", "Did you mean convfp"),
        ("pool -n 1", "no operation 'pool'"),
        ("conv -S nonesuch", "no solver 'nonesuch'"),
        ("conv -g 2", "Invalid group number"),
        ("conv -H 2", "leave no output"),
        ("conv -Z 1 -L 4", "Vectorised layouts"),
        ("conv -I NCHWc4", "vectorised layout"),
        ("conv -U fp8", "Cast types"),
        ("convint8 -F 2", "forward only"),
        ("CBAInfer -F 0", "batch normalisation"),
        ("conv --alpha nan", "must be finite"),
        ("conv -G 1", "needs -V 0"),
    ],
)
def test_bad_usage_is_named_and_exits_2(command, message):
    assert message in run(command, status=2)


def test_a_problem_too_large_is_refused_at_once():
    result = CliRunner().invoke(main, ["conv", "-n", "100000", "-c", "1000", "-H", "1000", "-W", "1000"])
    assert (result.exit_code, bool(re.search(r"needs [\d,]+ bytes .* which has [\d,]+", result.output))) == (1, True)


def test_a_failure_exits_1_and_explains_itself(plant):
    plant(Planted(wrong_border))
    output = run(f"{SMALL} -F 1 -S wrong_border", status=1)
    assert re.search(r"Forward Convolution FAILED: \S+ > 1.5e-06", output)
    assert re.search(r"Worst element \(n=\d, c=\d, h=\d, w=8\): \S+, but the CPU reference has \S+", output)
    assert "FAILED" in run(output.split(" faltung ")[-1], status=1)


def test_data_files_dumps_and_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.arange(4, dtype="f4").tofile("x.bin")
    np.array([1, 10], "f4").tofile("w.bin")
    command = "conv -n 1 -c 1 -H 1 -W 4 -k 1 -y 1 -x 2 -F 1 -S 0 -d x.bin -o 1 -C cache"
    for _ in range(2):
        assert "Read data from input file x.bin" in run(f"{command} -e w.bin")
        for source in "gpu", "gpu_ref", "cpu":
            assert np.fromfile(f"dump_fwd_out_{source}.bin", "f4").tolist() == [10, 21, 32]
    assert "x.bin has 16 bytes, but 2 elements" in run(f"{command} -e x.bin", status=2)
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize(("value", "side"), [("0", "CPU"), ("enabled", "GPU")])
def test_the_reference_switch_and_the_seed(value, side, set_variables):
    set_variables(MIOPEN_DRIVER_USE_GPU_REFERENCE=value, MIOPEN_DEBUG_DRIVER_PRNG_SEED="0x10")
    output = run(f"{SMALL} -F 1 -S 0")
    assert (re.findall(r"on (\w+) reference", output), "PRNG seed: 16" in output) == ([side], True)


def test_many_iterations_are_queued_in_batches(monkeypatch):
    batches = []
    monkeypatch.setattr(runs, "_QUEUED_MS", 1)
    monkeypatch.setattr(Trial, "time_ms", lambda trial, executable, count: batches.append(count) or 0.25)
    assert "Elapsed: 0.250000 ms" in run(f"{SMALL} -F 1 -t 1 -i 10007 -V 0 -S 0")
    assert sum(batches) == 10007
    assert max(batches) < 1000


def test_a_bad_variable_is_named(set_variables):
    set_variables(MIOPEN_DEBUG_CONV_GEMM="2")
    assert "MIOPEN_DEBUG_CONV_GEMM is '2'" in run(SMALL, status=2)


def test_find_shows_every_solver_and_db_moves_the_record(tmp_path):
    (report,) = json.loads(run(f"find {SMALL} -F 1 --json"))["problems"]
    assert {"1004/implicit_gemm", "85/ConvDirectNaiveConvFwd"} <= {row["solver"] for row in report["solutions"]}
    assert "filter_height: needs" in report["others"]["winograd_2x2"]
    records = perfdb.all_records()
    run(f"db export {tmp_path}/records.jsonl")
    assert "Removed 1 records" in run("db clear --yes")
    run(f"db import {tmp_path}/records.jsonl")
    assert perfdb.all_records() == records
    assert [row["problem"] for row in json.loads(run("db list --json"))] == [report["command"]]


LINES = {
    "logger_prefix": f"12345 MIOpen(HIP)   0.095: Command [LogCmdConvolution] ./bin/MIOpenDriver {SMALL} -F 2 -t 1",
    "windows": f"MIOpen(HIP): Command [LogCmdConvolution] MIOpenDriver.exe {SMALL} -F 2\r",
    "direction_in_the_prefix": f"miopenConvolutionBackwardData: ./bin/MIOpenDriver {SMALL} -t 1",
    "old_echo": f"MIOpenDriver: {SMALL} -F 1 -F 2",
    "shell": f"user@box:~$ MIOPEN_FIND_MODE=1 /opt/rocm/bin/MIOpenDriver {SMALL} -F 2 2>&1 | tee log",
    "comment": f"{SMALL} -# 1 -F 2  # the slow one",
    "continued": f"./MIOpenDriver {SMALL} \\\n    -F 2",
    "coloured": f"\x1b[32mMIOpenDriver\x1b[0m {SMALL}\u00a0-F\t2",
    "quoted": f'  "MIOpenDriver {SMALL} -F 2",',
    "markdown": f"- Run `MIOpenDriver {SMALL} -F 2` twice",
}


@pytest.mark.parametrize("name", LINES)
def test_raw_lines_give_the_clean_problem(name):
    (line,) = read_lines(["Info [Find] MIOpenDriver is starting up", *LINES[name].split("\n")], "log")
    assert (line.number, line.error) == (2, None)
    assert list(line.command.problems.values()) == [problem(f"{SMALL} -F 2")]


LOG = f"""\ufeffMIOpenDriver {SMALL} -F 1 -S 137
MIOpenDriver pool -n 1
MIOpenDriver {SMALL} -F 1 w 1
MIOpenDriver {SMALL} -F 1 -t 1
MIOpenDriver {SMALL} -F 4 -S 0
"""


def test_replay_drops_repeats_and_carries_on_after_a_bad_line():
    result = CliRunner().invoke(main, ["replay", "-", "--json", "--batch", "3"], input=LOG)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["counts"]) == (2, {"verified": 2, "other operation": 1, "invalid": 1})
    first, _, bad, _ = report["rows"]
    assert (first["command"], "137 is not ours" in first["note"]) == (
        driver_command(problem(f"{SMALL} -n 3 -F 1")),
        True,
    )
    assert (bad["line"], "unexpected extra argument" in bad["note"]) == (3, True)


def test_replay_stops_at_its_budget_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=list").write_text(f"{SMALL} -F 1 -S 0\n")
    assert "1 not reached" in run("replay =list --state state --budget 0", status=1)
    assert "The costliest" in run("replay =list --state state")
    (row,) = csv.DictReader(io.StringIO(run("replay =list --state state --budget 0 --csv")))
    assert (row["outcome"], row["file"]) == ("verified", "'=list")
    assert "not from a run like this one" in run("replay =list --state =list", status=2)


def test_a_file_without_commands_is_named(tmp_path):
    (tmp_path / "log").write_text(f"MIOpenDriver {SMALL}", encoding="utf-16")
    assert "must be UTF-8" in run(f"replay {tmp_path}/log", status=2)


def test_every_real_command_is_planned_or_explained(commands):
    files = [str(path) for path in commands.iterdir() if path.suffix in (".txt", ".log")]
    rows = json.loads(CliRunner().invoke(main, ["replay", "--dry-run", "--json", *files]).stdout)["rows"]
    assert {row["outcome"] for row in rows} == {"planned", "invalid", "other operation"}
    assert not [row for row in rows if "Naive" in (row["solver"] or "")]
    assert sum(row["outcome"] == "invalid" for row in rows) < 10


def test_a_logged_call_replays():
    call = (
        "import faltung, numpy as np; faltung.conv(np.ones((2, 9), 'f2'), np.ones((4, 2, 3), 'f2'), padding=((2, 0),))"
    )
    log = python(call, MIOPEN_ENABLE_LOGGING_CMD=1).stderr
    assert "--pad_w_after 0" in log
    assert "1 verified" in run("replay -", input=log)


def test_doctor_tests_each_device():
    report = json.loads(run("doctor --json"))
    assert report["Device 0"]["self-test"] == "passed"
    assert report["Device 0"]["fast path wgmma"] in ("works", "needs an NVIDIA Hopper GPU")


def test_help_and_completion_import_no_driver():
    code = "import sys; from faltung.driver import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    assert not {"numpy", "pyopencl"} & set(python(code).stdout.split())
    variables = dict(_FALTUNG_COMPLETE="bash_complete", COMP_WORDS="faltung conv --in_la", COMP_CWORD=2)
    assert "--in_layout" in python("from faltung.driver import main; main(prog_name='faltung')", **variables).stdout
