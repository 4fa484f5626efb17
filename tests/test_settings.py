"""The variables, and their page in the manual."""

from dataclasses import fields

import pytest
from support import ROOT

from faltung import SettingError
from faltung.settings import Settings


def test_the_manual_lists_every_variable():
    page = (ROOT / "docs" / "settings.md").read_text()
    for setting in fields(Settings):
        miopen = "yes" if setting.metadata["miopen"] else ""
        assert f"| `{setting.name.upper()}` | {miopen} | {setting.metadata['meaning']} |" in page


def test_our_spelling_wins_and_miopens_counts_only_where_it_has_one():
    read = Settings.read({"FALTUNG_LOG_LEVEL": "010", "MIOPEN_LOG_LEVEL": "2", "MIOPEN_PORTABLE": "1"})
    assert (read.log_level, read.portable) == (8, False)


@pytest.mark.parametrize(
    ("name", "value"), [("MIOPEN_DISABLE_CACHE", ""), ("MIOPEN_FIND_MODE", "4"), ("FALTUNG_WORKSPACE_LIMIT", "-1")]
)
def test_a_bad_value_names_its_variable(name, value):
    with pytest.raises(SettingError, match=name):
        Settings.read({name: value})
