"""What a driver is slow to make, kept on disk. An entry that cannot be used is a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import pyopencl as cl

from faltung import log, settings

_DIGEST_BYTES = hashlib.sha256().digest_size


def file_for(device: cl.Device, *recipe: str) -> Path | None:
    """The place of what this device's driver makes from the recipe. None if the cache is off."""
    if settings.current().disable_cache:
        return None
    owner = device.platform
    key = "\0".join([owner.name, owner.version, device.name, device.version, device.driver_version, *recipe])
    return settings.current().cache_folder / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"


def read(path: Path | None) -> bytes | None:
    """Drivers crash on damaged binaries, so each file starts with the digest of the rest."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if path else b""
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    return None


def write(path: Path | None, content: bytes) -> None:
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            os.replace(draft, path)
    except OSError as error:
        log.warn_unwritable(path.parent, error.strerror)
