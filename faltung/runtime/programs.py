"""Building programs, with a cache in memory and one on disk."""

import contextlib
import threading
import warnings

import pyopencl as cl

from faltung import log
from faltung.errors import BuildError
from faltung.runtime import cache, nvidia
from faltung.runtime.device import refuse_after_fork

_OPTIONS = ["-cl-std=CL1.2", "-w"]
_compiler_lock = threading.Lock()  # threads do not speed up builds, and some drivers hang under them


def _build(program: cl.Program, device: cl.Device) -> cl.Program:
    with _compiler_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        try:
            program.build(_OPTIONS, [device], cache_dir=False)  # type: ignore[arg-type]
        except cl.Error as error:
            raise BuildError(f"A kernel did not compile for {device.name.strip()}: {error}") from None
    return program


def _from_binary(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    return _build(cl.Program(context, [device], [binary]), device)


def binary_of(program: cl.Program, device: cl.Device) -> bytes:
    return bytes(program.binaries[program.devices.index(device)])


def compile_text(context: cl.Context, device: cl.Device, text: str) -> tuple[cl.Program, bytes]:
    """The program and the binary that gives it again, with no cache."""
    log.LOGGER.info("Compiling a program for %s", device.name.strip())
    program = _build(cl.Program(context, text), device)
    binary = binary_of(program, device)
    amended = nvidia.amended(binary, text)
    return program if amended == binary else _from_binary(context, device, amended), amended


_programs: dict[tuple[cl.Context, cl.Device, str], cl.Program] = {}
_MAX_PROGRAMS = 1024


def is_built(context: cl.Context, device: cl.Device, text: str) -> bool:
    """Whether `program` would return without compiling."""
    return (context, device, text) in _programs or cache.read(cache.file_for(device, *_OPTIONS, text)) is not None


def program(context: cl.Context, device: cl.Device, text: str, binary: bytes | None = None) -> cl.Program:
    """The program with this text. `binary` is what another process has compiled of it."""
    refuse_after_fork()
    built = _programs.pop((context, device, text), None)
    if built is None:
        path = cache.file_for(device, *_OPTIONS, text)
        if binary is not None:
            cache.write(path, binary)
        if binary := binary or cache.read(path):
            with contextlib.suppress(BuildError, cl.Error):
                built = _from_binary(context, device, binary)
        if built is None:
            built, binary = compile_text(context, device, text)
            cache.write(path, binary)
    _programs[context, device, text] = built  # at the end, where the most recently used are
    for stale in list(_programs)[:-_MAX_PROGRAMS]:
        _programs.pop(stale, None)
    return built
