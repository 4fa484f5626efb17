"""NVIDIA's GPUs as solvers see them, and ways to check their kernels with no GPU."""

from dataclasses import replace

from faltung.plans import DeviceInfo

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
A100 = replace(H100, name="NVIDIA A100", compute_units=108, clock_mhz=1410, features=frozenset({"ptx"}))
