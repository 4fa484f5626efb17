"""Damaged commands, logs, exports and variables end in a result or in one of our errors, and soon.

`--fuzz SECONDS` runs each parser for that long. What a long run finds goes into FOUND.
"""

import contextlib
import io
import itertools
import random
import re
import time
from dataclasses import fields

import pytest
from nvidia_gpus import H100
from support import ROOT, STYLES

from faltung import FaltungError, finder, perfdb, settings, solvers
from faltung.driver import flags, logs
from faltung.driver.commands import parse

NUMBERS = ["0", "1", "2", "3", "5", "7", "16", "17", "64", "255", "1000", "65536", "-1", "2147483648", "9" * 30, "1e9"]
ODD = ["", " ", "nan", "inf", "1,2", "1,2,3,4,5,6,7", "NHWC", "float16", "int8", "trans", "same", "'", '"', "\\", "~x"]
ODD += [
    "\0",
    "\ufeff",
    "\u2013",
    "\u0663",
    "\u00b2",
    "\ud800",
    "%s",
    "{}",
    "[" * 3000,
    "9" * 5000,
    "null",
    "true",
    "\n",
]
COMMANDS = [
    line
    for path in sorted(ROOT.glob("benchmarks/**/*.txt"))
    for line in path.read_text().splitlines()
    if line and not line.startswith("#")
] + ["MIOpenDriver gemmfp16 -m 64 -n 32 -k 16", "MIOpenDriver CBAInfer -F 4 -n 2 -c 8 -H 9 -W 9 -k 4"]
FLAGS = sorted({name for base in ("conv", "gemm", "CBAInfer") for each in flags.options(base) for name in each.opts})
EXPORT = (ROOT / "tests" / "fixtures" / "format-1.jsonl").read_text()
FOUND = {
    "command": [
        ["conv", "--in_data", "\0"],
        ["conv", "-d", "\ud800"],
        ["convfp16", "-n", "9" * 30, "-F", "1"],
        ["conv", "--in_strides", f"0,{'9' * 30},1024,0,32,1,0"],
    ],
    "log": [],
    "export": [],
    "variable": [{"FALTUNG_SYSTEM_DB_PATH": "~x"}],
}


def damaged(text, draw):
    pieces = re.findall(r"\d+|\w+|.", text, re.DOTALL)
    for _ in range(draw.randint(1, 4)):
        at, other = draw.randrange(len(pieces)), draw.choice(pieces)
        pieces[at] = draw.choice([draw.choice(NUMBERS), draw.choice(ODD), other, pieces[at] + draw.choice(ODD)])
    return "".join(pieces)


def draw_command(draw):
    changes = [(draw.choice(FLAGS), draw.choice(NUMBERS * 4 + ODD)) for _ in range(draw.randint(1, 5))]
    return [*draw.choice(COMMANDS).removeprefix("MIOpenDriver ").split(), *itertools.chain(*changes)]


def plan_command(words):
    for problem in parse(words).problems.values():
        for device in H100, STYLES["cpu"]:
            best = next(finder.candidates(finder.Ranking(problem), device), None)
            assert best is None or best.choice.plan(problem, device).workspace_bytes <= device.workspace_limit


def import_export(text):
    perfdb.import_records(io.StringIO(text), "export")
    for record in perfdb.all_records():
        assert perfdb.Record.from_json(record.to_json()) == record
    perfdb.clear()


def draw_variable(draw):
    name = draw.choice(fields(settings.Settings)).name.upper()
    return {f"FALTUNG_{name}": damaged(draw.choice([*NUMBERS, "on", "FAST", "/tmp/a", "85;direct", "~/a"]), draw)}


def read_variable(environment):
    now = settings.Settings.read(environment)
    assert now.cache_folder.is_absolute()
    for name in now.disable_solvers:
        solvers.solver_named(name)


PARSERS = {
    "command": (draw_command, plan_command),
    "log": (
        lambda draw: damaged("\n".join(f"MIOpen(HIP): Command [x] ./bin/{draw.choice(COMMANDS)}" for _ in "ab"), draw),
        lambda text: logs.read_files([io.StringIO(text)]),
    ),
    "export": (lambda draw: damaged(EXPORT, draw), import_export),
    "variable": (draw_variable, read_variable),
}


@pytest.mark.parametrize("parser", PARSERS)
def test_bad_input_gets_an_error_of_ours(parser, request):
    (make, read), draw = PARSERS[parser], random.Random(request.config.getoption("--seed"))
    deadline, faults = time.monotonic() + request.config.getoption("--fuzz"), {}
    for number, case in enumerate(itertools.chain(FOUND[parser], map(make, itertools.repeat(draw)))):
        if number > 60 and time.monotonic() > deadline:
            break
        start = time.process_time()
        try:
            with contextlib.suppress(FaltungError):
                read(case)
        except Exception as error:
            faults.setdefault(repr(error)[:60], ascii(case)[:700])
        if time.process_time() - start > 12:  # two seconds for each of three directions on two devices
            faults[f"slow {number}"] = ascii(case)[:700]
    print(f"{number} cases")
    assert not faults, "\n".join(map(str, faults.items()))
