"""Runs NVIDIA's kernels on the host: their own source, with each inline instruction done by machine.c.

It checks indexing, alignment and the order of waits. It says nothing of speed, or of how tensor cores round.
"""

import ctypes
import functools
import hashlib
import re
import tempfile
from pathlib import Path

import numpy as np
import pyopencl as cl

from faltung import kernels
from faltung.plans import TensorMaps
from nvidia_gpus.assembly import compile_for_nvidia, run

# The text of an instruction, and the function of machine.c that does it. Its groups are that function's numbers.
INSTRUCTIONS = {
    r"^$|^prefetch|setmaxnreg|^fence|wgmma\.(?:fence|commit|wait)": "nothing",
    r"cvt\.rn\.(b)?f16x2": "narrow_pair",
    r"cvt\.f32\.f16": "widen_pair",
    r"cvt\.pack": "pack_bytes",
    r"^prmt": "permute_bytes",
    r"^dp4a": "add_byte_products",
    r"ex2\.approx": "power_of_two",
    r"rcp\.approx": "reciprocal",
    r"ld\.global\.nc\.v(\d)": "load_words",
    r"st\.global\.v(\d)": "store_words",
    r"cp\.async\.c[ag]\.shared": "start_copy",
    r"cp\.async\.commit_group": "commit_copies",
    r"cp\.async\.wait_group": "wait_for_copies",
    r"bar\.warp\.sync": "warp_barrier",
    r"bar\.sync": "named_barrier",
    r"shfl\.sync\.idx": "from_first_lane",
    r"shfl\.sync\.bfly": "from_other_lane",
    r"ldmatrix\S*\.x(\d)(\.trans)?": "load_matrices",
    r"mma\.sync\S*k(\d+)\.row\.col\.[fs]32\.(b)?": "warp_product",
    r"wgmma\.mma_async\S*n(\d+)k(\d+)\.[fs]32\.(b)?[^}]*\}, (\{)?": "warpgroup_product",
    r"mbarrier\.init": "barrier_init",
    r"mbarrier\.arrive(\.expect_tx)?": "barrier_arrive",
    r"mbarrier\.try_wait": "barrier_wait",
    r"tensormap\.replace": "set_map_address",
    r"cp\.async\.bulk\.tensor\.\dd(\.im2col)?": "copy_box",
}
_ASM = re.compile(r'(?:tail )?call ([^\n"]+?) asm (?:sideeffect )?"([^"]*)", "([^"]*)"\((.*)\) #\d+')
_folder = tempfile.TemporaryDirectory()


def _numbers(text):
    text = text.removeprefix("/*@")
    name, match = next((name, match) for pattern, name in INSTRUCTIONS.items() if (match := re.search(pattern, text)))
    numbers = [int(group) if group and group.isdigit() else int(bool(group)) for group in match.groups()]
    if name == "warpgroup_product":  # whether A and B are transposed
        flags = re.findall(r", (1 - )?(\d)", text)[3:]
        numbers += [0, 0, *(int(bool(negated)) ^ int(flag) for negated, flag in flags)][-2:]
    return name, numbers


def _stand_in(number, result, text, constraints, types):
    """LLVM code that lays the operands out as the instruction numbers them, and calls machine.c."""
    outputs = [] if result == "void" else result.strip("{ }").split(", ")
    inputs = [entry for entry in constraints.split(",") if entry and entry[0] not in "=~"]
    fresh = iter(range(len(outputs), 256))
    name, numbers = _numbers(text)

    def slot(label, index, kind):
        return [
            f"%{label}0 = getelementptr [256 x i64], [256 x i64]* %v, i64 0, i64 {index}",
            f"%{label} = bitcast i64* %{label}0 to {kind}*",
        ]

    lines = ["%v = alloca [256 x i64]", *slot("v_", 0, "i64")]
    for i, (kind, constraint) in enumerate(zip(types, inputs, strict=True)):
        lines += slot(f"in{i}_", constraint if constraint.isdigit() else next(fresh), kind)
        lines += [f"store i64 0, i64* %in{i}_0", f"store {kind} %a{i}, {kind}* %in{i}_"]
    lines.append(f"call void @{name}(i64* %v_{''.join(f', i32 {value}' for value in [*numbers, *[0] * 6][:6])})")
    value = "undef" if outputs else ""
    for i, kind in enumerate(outputs):
        lines += [*slot(f"out{i}_", i, kind), f"%r{i} = load {kind}, {kind}* %out{i}_"]
        if len(outputs) > 1:
            lines.append(f"%s{i} = insertvalue {result} {value}, {kind} %r{i}, {i}")
        value = f"%s{i}" if len(outputs) > 1 else "%r0"
    parameters = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(types))
    return "\n".join([f"define internal {result} @asm{number}({parameters}) {{", *lines, f"ret {result} {value}", "}"])


def _for_the_host(code):
    stand_ins = {}

    def call(match):
        result, text, constraints, arguments = match.groups()
        types = tuple(re.findall(r"(?:^|, )(i\d+|float) (?![^(]*\))", re.sub(r"\([^()]*\)", "", arguments)))
        number = stand_ins.setdefault((result, text, constraints, types), len(stand_ins))
        return f"call {result} @asm{number}({arguments})"

    code = _ASM.sub(call, code).replace("@llvm.nvvm.", "@nvvm.")
    code = re.sub(r'^target .*|"target-(cpu|features)"="[^"]*"|spir_kernel', "", code, flags=re.MULTILINE)
    code = re.sub(r"(addrspace\(3\) global .* undef)", r'\1, section "local_memory"', code)
    declarations = [f"declare void @{name}(i64*, i32, i32, i32, i32, i32, i32)" for name in INSTRUCTIONS.values()]
    return "\n".join([code, *declarations, *(_stand_in(number, *key) for key, number in stand_ins.items())])


@functools.cache
def _machine():
    path = Path(_folder.name, "machine.o")
    run(["clang-14", "-O2", "-fPIC", "-c", Path(__file__).with_name("machine.c"), "-o", path])
    return path


@functools.cache
def _library(text, kernel, buffers):
    arguments = "".join(f"(global void *)arguments[{i}], " for i in range(buffers))
    entry = f"kernel void entry(global ulong *arguments, global Sizes *sizes) {{ {kernel}({arguments}*sizes); }}"
    code = _for_the_host(compile_for_nvidia(f"{text}\n{entry}", "-O1", "-emit-llvm"))
    path = Path(_folder.name, f"{hashlib.sha256(text.encode()).hexdigest()}.so")
    run(["clang-14", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", _machine(), "-x", "ir", "-", "-lm", "-o", path], code)
    library = ctypes.CDLL(path)
    library.launch.restype = ctypes.c_char_p
    return library


def _descriptors(maps):
    """In the form of machine.c's Map, after the checks of NVIDIA's encoder."""
    words = np.zeros((len(maps.recipes), 32), np.int32)
    for row, recipe in zip(words, maps.recipes, strict=True):
        size = recipe.dtype.itemsize
        assert all(stride * size % 16 == 0 for stride in recipe.strides)
        assert recipe.box[0] * size in (64, 128)
        assert max(recipe.box) <= (1024 if recipe.corners else 256)
        fields = ((size, len(recipe.shape)), recipe.shape, (1, *recipe.strides), recipe.box, recipe.steps)
        for start, values in zip((2, 4, 9, 14, 19, 22), (*fields, sum(recipe.corners, ())), strict=True):
            row[start : start + len(values)] = values
    return np.tile(words.ravel(), maps.copies)


class Emulated:
    """Stands in for an Executable, on the buffers of a CPU device."""

    def __init__(self, device, plan):
        self.device, self.plan = device, plan

    def __call__(self, buffers):
        scratch = {name: self.device.scratch(name, nbytes) for name, nbytes in self.plan.scratch_bytes.items()}
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped = {
            name: cl.enqueue_map_buffer(self.device.queue, buffer, access, 0, (buffer.size,), np.uint8)[0]
            for name, buffer in {**scratch, **buffers}.items()
        }
        for launch in self.plan.launches:
            memory = mapped | {maps: _descriptors(maps) for maps in launch.buffers if isinstance(maps, TensorMaps)}
            addresses = np.array([memory[name].ctypes.data if name else 0 for name in launch.buffers], np.uint64)
            library = _library(kernels.program_text(launch), launch.kernel, len(addresses))
            fault = library.launch(addresses.ctypes, kernels.sizes_argument(launch), launch.groups, launch.group_size)
            assert fault is None, f"{launch.kernel}: {fault.decode()}"
        for array in mapped.values():
            array.base.release(self.device.queue)
