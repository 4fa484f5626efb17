"""Debian's clang and libclc turn a kernel into PTX, and NVIDIA's ptxas checks every instruction."""

import re
import subprocess
from importlib import metadata

from faltung import kernels
from faltung.runtime import nvidia


def compile_for_nvidia(text, *options):
    clang = "clang-14 -x cl -cl-std=CL1.2 -target nvptx64-nvidia-nvcl -march=sm_80 -Dasm=__asm__ -w -S - -o -"
    library = "-ferror-limit=2 -Xclang -mlink-builtin-bitcode -Xclang /usr/lib/clc/nvptx64--nvidiacl.bc"
    return run([*clang.split(), *library.split(), *options], text).stdout


def run(command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def assemble(launch, folder, target="sm_90a"):
    """What ptxas reports on the launch's program."""
    text = kernels.program_text(launch)
    ptx = re.sub(r"\.version \S+", ".version 8.5", compile_for_nvidia(text, "-O3"))
    ptx = re.sub(r"(\.entry [^)]*\))", rf"\1\n.reqntid {launch.group_size}, 1, 1", ptx).encode()
    (folder / "kernel.ptx").write_bytes(nvidia.amended(nvidia.for_hopper(ptx) if target == "sm_90a" else ptx, text))
    ptxas = next(file.locate() for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
    return run([ptxas, "-v", f"-arch={target}", folder / "kernel.ptx", "-o", folder / "kernel.cubin"]).stderr
