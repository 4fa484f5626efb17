"""An H100 as solvers see it, and a compiler for its kernels that needs no GPU."""

import re
import subprocess

from faltung import kernels
from faltung.plans import DeviceInfo
from faltung.runtime import nvidia

H100 = DeviceInfo(
    name="NVIDIA H100 80GB HBM3",
    driver="NVIDIA CUDA 580",
    is_cpu=False,
    compute_units=132,
    clock_mhz=1980,
    max_group_size=1024,
    local_bytes=48 * 1024,
    memory_bytes=80 * 2**30,
    max_buffer_bytes=20 * 2**30,
    workspace_limit=10 * 2**30,
    features=frozenset({"ptx", "wgmma"}),
)


def assemble(launch, folder):
    """What ptxas reports on the launch's program."""
    source, ptx = folder / "kernel.cl", folder / "kernel.ptx"
    source.write_text(kernels.program_text(launch))
    clang = "clang-14 -x cl -cl-std=CL1.2 -target nvptx64-nvidia-nvcl -march=sm_80 -O3 -Dasm=__asm__ -w -S"
    library = "-Xclang -mlink-builtin-bitcode -Xclang /usr/lib/clc/nvptx64--nvidiacl.bc"
    subprocess.run([*clang.split(), *library.split(), source, "-o", ptx], check=True)
    text = re.sub(r"\.version \S+", ".version 8.5", ptx.read_text())
    text = re.sub(r"(\.entry [^)]*\))", rf"\1\n.reqntid {launch.group_size}, 1, 1", text)
    ptx.write_bytes(nvidia.retarget(text.encode()))
    done = subprocess.run(
        ["ptxas", "-v", "-arch=sm_90a", ptx, "-o", folder / "kernel.cubin"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr
