"""The benchmark's bookkeeping. Nothing here judges a time."""

import json

import pytest
from click.testing import CliRunner
from support import problem

from benchmarks import compare, contest


def test_the_floor_is_the_largest_of_its_three_terms():
    assert contest.floor_ms(problem("convfp16 -n 128 -c 256 -H 14 -W 14 -k 256 -p 1 -q 1")) == pytest.approx(
        0.03746, 1e-3
    )
    assert contest.floor_ms(problem("convfp16 -n 256 -c 128 -H 28 -W 28 -k 512 -y 1 -x 1")) == pytest.approx(
        0.08568, 1e-3
    )
    assert contest.floor_ms(problem("conv -n 1")) == 0.0025


def test_the_headline_leaves_int8_out():
    ratios = [("a", 1.0), ("a", 4.0), ("b", 8.0), ("int8", 100.0)]
    rows = [{"class": name, "label": "fwd", "peer_ms": ratio, "tuned_ms": 1.0} for name, ratio in ratios]
    assert [row["tuned"] for row in compare.summarise(rows)] == pytest.approx([2, 8, 100, 4])


@pytest.mark.cpu
@pytest.mark.parametrize("word", ["conv", "convfp16", "convbfp16"])
def test_a_planned_layer_has_a_peer_in_every_type(word, device):
    layer = problem(f"{word} -n 1 -c 8 -H 6 -W 6 -k 8 -F 1")
    assert contest.contest(layer, device, ["untuned"], None, with_peer=True, planned=True)["peer_ms"] > 0


def test_a_run_writes_json_and_resumes(tmp_path):
    (tmp_path / "tiny.txt").write_text("MIOpenDriver conv -n 2 -c 8 -H 10 -W 10 -k 8 -y 2 -x 2 -F 1\n")
    arguments = f"{tmp_path}/tiny.txt --seconds 0 --state {tmp_path}/state --json {tmp_path}/out.json".split()
    documents = []
    for extra in [], ["--budget", "0"]:
        result = CliRunner().invoke(compare.main, arguments + extra, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        documents.append(json.loads((tmp_path / "out.json").read_text()))
    assert documents[0] == documents[1]
    assert documents[0]["problems"][0].keys() >= {"peer_ms", "tuned_ms", "untuned_ms", "command"}
