"""Keeping the caches of pyopencl and PoCL from failing a call where the home is missing, read-only or shared."""

import atexit
import contextlib
import importlib
import os
import shutil
import tempfile

from faltung import settings


def _import_pyopencl_without_its_cache() -> None:
    """It locks a file in the home, and we keep compiled programs ourselves. The variable is read only at import."""
    is_set = "PYOPENCL_NO_CACHE" in os.environ
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    importlib.import_module("pyopencl")
    if not is_set:
        del os.environ["PYOPENCL_NO_CACHE"]


def give_pocl_a_cache() -> None:
    """PoCL offers no device without a folder to write to."""
    if "POCL_CACHE_DIR" in os.environ:
        return
    folder = settings.current().cache_folder / "pocl"
    with contextlib.suppress(OSError):
        if not settings.current().disable_cache:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                trial.write(b"room")
            os.environ["POCL_CACHE_DIR"] = str(folder)
            return
    with contextlib.suppress(OSError):
        os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="faltung-")
        atexit.register(shutil.rmtree, os.environ["POCL_CACHE_DIR"], ignore_errors=True)


_import_pyopencl_without_its_cache()
