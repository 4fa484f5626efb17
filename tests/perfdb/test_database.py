"""The database never fails a call, and never loses what it has reported as stored."""

import io
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from nvidia_gpus import H100
from support import NHWC, ROOT, problem, python

from faltung import ArgumentError, StorageError, finder, perfdb, settings
from faltung.perfdb import Entry, Record
from faltung.solvers import solver_named

FIXTURES = Path(__file__).parent.parent / "fixtures"
LAYER = "conv -n 2 -c 8 -H 10 -W 10 -k 8 -F 1"
CONFIG = dict(rows=64, columns=64, depth=16, item_rows=4, item_columns=4)
ENTRY = Entry("implicit_gemm", 1, CONFIG, pinned=True, tuned=True, time_ms=0.25, workspace_bytes=0)
RECORD = Record(H100.name, H100.driver, perfdb.problem_key(problem(LAYER)), True, (ENTRY,))
CONVOLVE = "import faltung, numpy as np; print(faltung.conv(np.ones((1, 2, 5), 'f4'), np.ones((1, 2, 3), 'f4')).sum())"


def _export(*records):
    text = io.StringIO()
    perfdb.write_export(records, text)
    return text.getvalue().splitlines()


def test_the_key_holds_the_whole_problem_but_not_its_scalars():
    def key(flags):
        return perfdb.problem_key(problem(f"{LAYER} {flags}"))

    variants = ["", NHWC, "-I NHWC", "-u 2", "-l 2", "-g 2", "-b 1", "--alpha 3", "--pad_w_after 1", "-M 0", "-m trans"]
    assert len(set(map(key, variants))) == len(variants)
    assert key("--alpha 3") == key("--alpha 5")
    assert key("--in_strides 0,800,100,0,10,1,64") == key("") != key("--in_strides 0,800,100,0,10,1,65")


def test_hostile_text_stays_text():
    record = replace(RECORD, device="'; DROP TABLE records; --")
    assert perfdb.user_database().store(record)
    assert perfdb.user_database().exact(record.device, record.problem) == [record]


def test_an_untuned_entry_does_not_replace_a_tuned_one():
    perfdb.user_database().store(RECORD)
    perfdb.user_database().store(replace(RECORD, entries=(replace(ENTRY, tuned=False, time_ms=9.0),)))
    assert perfdb.all_records() == [RECORD]


def test_format_1_opens_whole():
    folder = settings.current().database_folder
    folder.mkdir()
    shutil.copy(FIXTURES / "format-1.sqlite", folder / "records.sqlite")
    in_database = perfdb.all_records()
    assert RECORD in in_database
    assert perfdb.clear() == 2
    assert perfdb.import_records((FIXTURES / "format-1.jsonl").read_text().splitlines(), "export") == 2
    assert perfdb.all_records() == in_database
    assert dict(finder.immediate(problem(LAYER), H100).best.choice.config) == CONFIG


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {**CONFIG, "rows": 65}}, "has no configuration"),
        ({"config": {"rows": "64); evil("}}, "more than whole numbers"),
        ({"solver": "nonesuch"}, "no solver"),
        ({"time_ms": -1}, "not a positive number"),
        ({"pinned": "yes"}, "pinned"),
    ],
)
def test_an_import_with_one_bad_record_changes_nothing(change, message):
    bad = replace(RECORD, driver="other", entries=(replace(ENTRY, **change),))
    with pytest.raises(ArgumentError, match=f"line 3: .*{message}"):
        perfdb.import_records(_export(RECORD, bad), "file")
    assert perfdb.all_records() == []


@pytest.mark.parametrize("lines", [[], ["{}"], ['{"faltung_records": 2}'], ['{"faltung_records": 1}', "[" * 10**5]])
def test_what_is_no_export_is_refused(lines):
    with pytest.raises(ArgumentError, match="file"):
        perfdb.import_records(lines, "file")


def test_a_damaged_database_is_set_aside(caplog):
    perfdb.user_database().store(RECORD)
    path = perfdb.user_database().path
    damaged = b"not a database" + path.read_bytes()[14:]
    path.write_bytes(damaged)
    assert finder.immediate(problem(LAYER), H100).best.origin == "estimate"
    assert [aside.read_bytes() for aside in path.parent.glob("*.damaged-*")] == [damaged]
    assert "is damaged" in caplog.text
    assert perfdb.user_database().store(RECORD)


def test_a_newer_database_is_left_untouched():
    perfdb.user_database().store(RECORD)
    path = perfdb.user_database().path
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    before = path.read_bytes()
    assert not perfdb.user_database().store(replace(RECORD, driver="other"))
    with pytest.raises(StorageError):
        perfdb.clear()
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_an_unusable_home_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    home = tmp_path / "file" / "home"  # nothing can be made there, not even by root
    places = dict.fromkeys(
        ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "FALTUNG_HOME", "FALTUNG_CUSTOM_CACHE_DIR"), home
    )
    done = python("import os; os.environ.pop('POCL_CACHE_DIR', 0); " + CONVOLVE, MIOPEN_FIND_MODE="NORMAL", **places)
    assert (done.returncode, done.stdout.strip()) == (0, "18.0"), done.stderr
    assert done.stderr.count("kept in memory only") == 1


WRITER = """
import sys
from dataclasses import replace
from faltung import perfdb
record = perfdb.Record.from_json(sys.argv[2])
for i in range(25):
    if perfdb.user_database().store(replace(record, driver=f"{sys.argv[1]}.{i}")):
        print(f"{sys.argv[1]}.{i}", flush=True)
"""


def test_sixteen_writers_of_which_some_are_killed():
    command = [sys.executable, "-c", WRITER]
    writers = [
        subprocess.Popen([*command, str(i), RECORD.to_json()], stdout=subprocess.PIPE, text=True, cwd=ROOT)
        for i in range(16)
    ]
    reported = []
    for victim in writers[::3]:
        reported.append(victim.stdout.readline().strip())
        os.kill(victim.pid, signal.SIGKILL)
    for i, writer in enumerate(writers):
        lines = writer.communicate(timeout=200)[0].split()
        assert i % 3 == 0 or (writer.returncode, len(lines)) == (0, 25)
        reported += lines
    assert {record.driver for record in perfdb.all_records()} >= set(reported)


def test_shipped_records_name_declared_configurations():
    for path in (ROOT / "faltung" / "perfdb" / "shipped").glob("*.jsonl"):
        for line in path.read_text().splitlines()[1:]:
            for entry in json.loads(line)["entries"]:
                solver = solver_named(entry["solver"])
                assert (solver.declares(entry["config"]), entry["revision"]) == (True, solver.revision), line


def test_a_system_folder_serves_until_the_user_has_a_record(tmp_path, set_variables):
    (tmp_path / "site.jsonl").write_text("\n".join(_export(RECORD)))
    set_variables(MIOPEN_SYSTEM_DB_PATH=tmp_path)
    assert finder.immediate(problem(LAYER), H100).best.origin == "shipped"
    perfdb.user_database().store(RECORD)
    assert finder.immediate(problem(LAYER), H100).best.origin == "database"
