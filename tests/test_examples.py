"""The examples, and the Python in the manual, run as they stand."""

import re

import pytest
from support import ROOT, python

PAGES = [path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in path.read_text()]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")) + PAGES, ids=lambda path: path.name)
def test_it_runs(path):
    text = path.read_text()
    done = python(text if path.suffix == ".py" else "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    assert done.returncode == 0, done.stderr
