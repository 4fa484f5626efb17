import os
import random
import shutil
import tempfile
from pathlib import Path

import loky
import pytest

from faltung import settings, solvers
from faltung.problem import DTYPES
from faltung.runtime import get_device

MOST_CONTEXTS = 48
KEPT_VARIABLES = ("FALTUNG_DEVICE", "FALTUNG_CUSTOM_CACHE_DIR")


def pytest_addoption(parser):
    parser.addoption("--commands", type=Path, help="a folder of real MIOpenDriver commands and logs")
    parser.addoption("--big", action="store_true", help="also run the tests that need gigabytes")
    parser.addoption("--share", type=float, default=0.3, help="the share of the solvers' matrix to run; 1 is all")
    parser.addoption("--cases", type=int, default=30, help="the number of random calls in the property test")
    parser.addoption("--alike", type=int, default=1, help="this many in a row differ only in sizes and values")
    parser.addoption("--fuzz", type=float, default=0, help="the seconds for which to fuzz each parser")
    parser.addoption("--seed", type=int, default=0, help="picks that share, those calls, and the configurations")


def pytest_collection_modifyitems(config, items):
    def is_drawn(item):
        return random.Random(f"{config.getoption('--seed')} {item.name}").random() < config.getoption("--share")

    items[:] = [item for item in items if not item.get_closest_marker("sampled") or is_drawn(item)]


def pytest_configure(config):
    markers = {family.name.lower(): "solvers of this family" for family in solvers.Family}
    markers |= {dtype.name: "operands of this type" for dtype in DTYPES}
    markers |= {"gpu": "needs a GPU", "cpu": "needs a CPU device", "big": "needs gigabytes, and --big"}
    markers["nvidia"] = "NVIDIA's instructions, which a CPU emulates if there is clang-14"
    markers["sampled"] = "runs if it is in the --share"
    for name, meaning in markers.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Compiled kernels are shared between tests and runs; nothing else is.
    os.environ.setdefault("FALTUNG_CUSTOM_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))
    for name in [name for name in os.environ if name.startswith(("FALTUNG_", "MIOPEN_"))]:
        if name not in KEPT_VARIABLES:
            del os.environ[name]
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):  # each compiling process holds a GPU context
        os.environ["FALTUNG_COMPILE_PARALLEL_LEVEL"] = str(min(loky.cpu_count(), max(MOST_CONTEXTS // workers, 2)))
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    os.environ["FALTUNG_HOME"] = home.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("big") and not item.config.getoption("--big"):
        pytest.skip("needs --big")
    if item.get_closest_marker("nvidia") and get_device().hardware.is_cpu and not shutil.which("clang-14"):
        pytest.skip("needs an NVIDIA GPU, or clang-14 and libclc-14")
    for kind in ("gpu", "cpu"):
        if item.get_closest_marker(kind) and get_device().hardware.is_cpu != (kind == "cpu"):
            pytest.skip(f"needs a {kind.upper()}")


@pytest.fixture(autouse=True)
def set_variables(monkeypatch, tmp_path):
    """Gives each test an empty home, and returns a function that sets environment variables."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        settings.reload()

    set_all(FALTUNG_HOME=tmp_path / "home")
    yield set_all
    settings.reload()


@pytest.fixture(scope="session")
def device():
    return get_device()


@pytest.fixture
def commands(request):
    return request.config.getoption("--commands") or pytest.skip("needs --commands")


@pytest.fixture
def plant():
    """Returns a function that registers a solver until the test ends."""
    planted = []
    yield lambda solver: planted.append(solvers.register(solver)) or solver
    for solver in planted:
        solvers.unregister(solver)
