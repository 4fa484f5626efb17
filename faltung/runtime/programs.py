"""Building programs, with a cache in memory and one on disk. A cache entry that cannot be used is a miss."""

import contextlib
import hashlib
import os
import tempfile
import threading
import warnings
from pathlib import Path

import pyopencl as cl

from faltung import log, settings
from faltung.errors import BuildError
from faltung.runtime import nvidia
from faltung.runtime.device import refuse_after_fork

_OPTIONS = ["-cl-std=CL1.2", "-w"]
_DIGEST_BYTES = hashlib.sha256().digest_size
_compiler_lock = threading.Lock()  # threads do not speed up builds, and some drivers hang under them


def _build(program: cl.Program, device: cl.Device, text: str) -> cl.Program:
    with _compiler_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            options = _OPTIONS + [f"-cl-nv-maxrregcount={count}" for count in nvidia.register_limits(text)]
            program.build(options, [device], cache_dir=False)  # type: ignore[arg-type]
        except cl.Error as error:
            raise BuildError(f"A kernel did not compile for {device.name.strip()}: {error}") from None
    return program


def _from_binary(context: cl.Context, device: cl.Device, text: str, binary: bytes) -> cl.Program:
    return _build(cl.Program(context, [device], [binary]), device, text)


def binary_of(program: cl.Program, device: cl.Device) -> bytes:
    return bytes(program.binaries[program.devices.index(device)])


def compile_text(context: cl.Context, device: cl.Device, text: str) -> tuple[cl.Program, bytes]:
    """The program and the binary that gives it again, with no cache."""
    log.LOGGER.info("Compiling a program for %s", device.name.strip())
    program = _build(cl.Program(context, text), device, text)
    binary = binary_of(program, device)
    if nvidia.is_hidden_in(text):
        binary = nvidia.retarget(binary)
        program = _from_binary(context, device, text, binary)
    return program, binary


def _cache_file(device: cl.Device, text: str) -> Path | None:
    if settings.current().disable_cache:
        return None
    owner = device.platform
    key = "\0".join([owner.name, owner.version, device.name, device.version, device.driver_version, *_OPTIONS, text])
    return settings.current().cache_folder / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"


def _read(path: Path | None) -> bytes | None:
    """Drivers crash on damaged binaries, so each file starts with the digest of the rest."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if path else b""
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    return None


def _write(path: Path | None, binary: bytes) -> None:
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            os.replace(draft, path)
    except OSError as error:
        log.warn_unwritable(path.parent, error.strerror)


_programs: dict[tuple[cl.Context, cl.Device, str], cl.Program] = {}
_MAX_PROGRAMS = 1024


def is_built(context: cl.Context, device: cl.Device, text: str) -> bool:
    """Whether `program` would return without compiling."""
    return (context, device, text) in _programs or _read(_cache_file(device, text)) is not None


def program(context: cl.Context, device: cl.Device, text: str, binary: bytes | None = None) -> cl.Program:
    """The program with this text. `binary` is what another process has compiled of it."""
    refuse_after_fork()
    built = _programs.pop((context, device, text), None)
    if built is None:
        path = _cache_file(device, text)
        if binary is not None:
            _write(path, binary)
        if binary := binary or _read(path):
            with contextlib.suppress(BuildError, cl.Error):
                built = _from_binary(context, device, text, binary)
        if built is None:
            built, binary = compile_text(context, device, text)
            _write(path, binary)
    _programs[context, device, text] = built  # at the end, where the most recently used are
    for stale in list(_programs)[:-_MAX_PROGRAMS]:
        _programs.pop(stale, None)
    return built
