"""The OpenCL C sources, and the step from a launch to a program's text and its last argument."""

import functools
import re
import struct
from importlib import resources

from faltung.plans import Launch

_INCLUDE = re.compile(r'^#include "([\w.]+)"$', re.MULTILINE)


@functools.cache
def read(name: str) -> str:
    """A file of this folder."""
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


@functools.lru_cache(maxsize=256)
def expand(source: str) -> str:
    """The source with each included header in its place, once, so that the text alone identifies a program."""
    seen = set()

    def include(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _INCLUDE.sub(include, read(match[1]))

    return _INCLUDE.sub(include, source)


def _arguments(launch: Launch) -> tuple[dict[str, float], dict[str, int]]:
    """The real and the integer sizes that are passed at run time. Reals always are: alpha must not compile anything."""
    reals = {name: value for name, value in launch.sizes.items() if isinstance(value, float)}
    counts = {
        name: int(value)
        for name, value in launch.sizes.items()
        if name not in reals and (value not in (0, 1) or name.endswith(launch.varying))
    }
    return reals, {} if launch.pinned else counts


def _types(launch: Launch) -> tuple[str, str]:
    return str(launch.defines.get("REAL", "float")), str(launch.defines.get("INDEX", "int"))


def program_text(launch: Launch) -> str:
    """The whole program. Launches that differ only in run-time sizes share it."""
    reals, counts = _arguments(launch)
    real, index = _types(launch)
    fields = [f"{real} {name.lower()};" for name in reals] + [f"{index} {name.lower()};" for name in counts]
    sizes = {
        name: f"(sizes.{name.lower()})" if name in reals or name in counts else f"(({index}){int(value)})"
        for name, value in launch.sizes.items()
    }
    defines = {name: int(value) if isinstance(value, bool) else value for name, value in launch.defines.items()}
    lines = [
        "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif",
        f"typedef struct {{ {' '.join(fields) or 'int unused;'} }} Sizes;",
        *(f"#define {name} {value}" for name, value in {"GROUP_SIZE": launch.group_size, **defines, **sizes}.items()),
        expand(launch.source),
    ]
    return "\n".join(lines)


def sizes_argument(launch: Launch) -> bytes:
    """The bytes of the kernel's `const Sizes sizes`."""
    reals, counts = _arguments(launch)
    real, index = ({"float": "f", "double": "d", "int": "i", "long": "q"}[name] for name in _types(launch))
    layout = real * len(reals) + index * len(counts)
    if not layout:
        return bytes(4)
    tail = "".join(f"0{code}" for code in set(layout))  # pads the end as a C compiler does
    return struct.pack(layout + tail, *reals.values(), *counts.values())
