// Hopper's barriers, tensor copy engine and warpgroup products, as inline PTX.
//
// The OpenCL compiler targets sm_90 and rejects what only sm_90a has. SM_90A hides such instructions in a comment,
// which runtime/nvidia.py uncovers. Addresses in local memory are 32-bit numbers.
#include "warps.h"

#define SM_90A(text) "/*@" text "@*/"
#ifndef SLICE_TERMS
#define SLICE_TERMS 64
#endif
#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)

#define WARPGROUP 128
#define MAP_BYTES 128
#define LINE_BYTES 128  // of a box in local memory, within which the copy engine swizzles
#define SLICE_BYTES (SLICE_TERMS * (int)sizeof(STORED(OPERAND_TYPE)))  // a line or half a one, which then takes its place
#define BLOCK_BYTES (64 * SLICE_BYTES)

#define RELEASE_REGISTERS(count) asm volatile(SM_90A("setmaxnreg.dec.sync.aligned.u32 " TEXT(count) ";"))
#define CLAIM_REGISTERS(count) asm volatile(SM_90A("setmaxnreg.inc.sync.aligned.u32 " TEXT(count) ";"))

INLINE void barrier_init(uint barrier, uint arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals) : "memory");
}

INLINE void show_to_copy_engine(void) { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

INLINE void barrier_arrive(uint barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

INLINE void barrier_expect(uint barrier, uint bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}

// A wait of many seconds is a fault, and ends the kernel with an error instead of hanging the device.
INLINE void barrier_wait(uint barrier, uint parity) {
    asm volatile("{ .reg .pred done, again; .reg .u32 tries; mov.u32 tries, 0;\n"
                 "WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 1000; @done bra DONE;\n"
                 "add.u32 tries, tries, 1; setp.lt.u32 again, tries, 0x4000000; @again bra WAIT; trap;\n"
                 "DONE: }" : : "r"(barrier), "r"(parity) : "memory");
}

// OpenCL does not tell the host where a buffer is, so each work-group writes that into its own copy of a map.
INLINE void set_map_address(global uchar *map, global const void *address) {
    asm volatile(SM_90A("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;")
                 : : "l"((ulong)map), "l"((ulong)address) : "memory");
}

INLINE void publish_maps(global uchar *maps, int count) {
    asm volatile("fence.proxy.tensormap::generic.release.gpu;" : : : "memory");
    UNROLL for (int i = 0; i < count; i++)
        asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" : : "l"((ulong)(maps + i * MAP_BYTES)) : "memory");
}

// A copy from the tensor of `map` to `to` in local memory, which counts its bytes at `barrier`.
typedef struct { uint to, barrier; global const uchar *map; } Copy;

#define COPY(mode, coordinates)                                                                          \
    "cp.async.bulk.tensor." mode ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " coordinates
#define COPY_OPERANDS(copy) "r"(copy.to), "l"((ulong)copy.map), "r"(copy.barrier)

// Coordinates are innermost first.
INLINE void copy_box(Copy copy, int first, int second, int third, int fourth) {
    asm volatile(COPY("4d", "{%3, %4, %5, %6}], [%2];")
                 : : COPY_OPERANDS(copy), "r"(first), "r"(second), "r"(third), "r"(fourth) : "memory");
}

// A line of channels from each of a run of pixels, which starts at (n, at) and is moved by `offset`. Both are (d, h, w).
INLINE void copy_patches(Copy copy, int rank, int n, int channel, int3 at, int3 offset) {
    const ushort d = offset.x, h = offset.y, w = offset.z;
    if (rank == 1)
        asm volatile(COPY("3d.im2col", "{%3, %4, %5}], [%2], {%6};")
                     : : COPY_OPERANDS(copy), "r"(channel), "r"(at.z), "r"(n), "h"(w) : "memory");
    else if (rank == 2)
        asm volatile(COPY("4d.im2col", "{%3, %4, %5, %6}], [%2], {%7, %8};")
                     : : COPY_OPERANDS(copy), "r"(channel), "r"(at.z), "r"(at.y), "r"(n), "h"(w), "h"(h) : "memory");
    else
        asm volatile(COPY("5d.im2col", "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};")
                     : : COPY_OPERANDS(copy), "r"(channel), "r"(at.z), "r"(at.y), "r"(at.x), "r"(n), "h"(w), "h"(h), "h"(d)
                     : "memory");
}

// Describes an operand to wgmma: matrices of 8 rows by 16 bytes, or by a `swizzled` 64 or 128, and the two distances between them.
INLINE ulong descriptor_of(uint address, uint leading, uint stride, uint swizzled) {
    return (address & 0x3ffff) / 16 | (ulong)(leading / 16) << 16 | (ulong)(stride / 16) << 32 | (ulong)(swizzled ? LINE_BYTES / swizzled : 0) << 62;
}

// One `part` of 32 bytes of a slice, from row or column `first` on. Its lines run along the depth, or else across it in blocks of 64.
INLINE ulong operand_at(uint address, bool along_depth, int first, int part) {
    const uint line = along_depth ? SLICE_BYTES : LINE_BYTES, skipped_bytes = first * SLICE_BYTES + part * (along_depth ? 32 : 16 * LINE_BYTES);
    return descriptor_of(address, along_depth ? 16 : BLOCK_BYTES, 8 * line, line) + skipped_bytes / 16;
}

// sums += a * b, for 64 rows, 32 bytes of terms and WGMMA_COLUMNS columns. The host writes the operand lists.
// Thread t holds rows 16 * (t / 32) + t % 32 / 4 + {0, 8} of columns 8 * j + 2 * (t % 4) + {0, 1}, at sums[4 * j + ...].
#define FLOAT_WGMMA(type, a_along_depth, b_along_depth) \
    "k16.f32." type "." type " " WGMMA_REGISTERS ", 1, 1, 1, 1 - " TEXT(a_along_depth) ", 1 - " TEXT(b_along_depth)
#define wgmma_of_float16(a_along_depth, b_along_depth) FLOAT_WGMMA("f16", a_along_depth, b_along_depth)
#define wgmma_of_bfloat16(a_along_depth, b_along_depth) FLOAT_WGMMA("bf16", a_along_depth, b_along_depth)
#define wgmma_of_int8(a_along_depth, b_along_depth) "k32.s32.s8.s8 " WGMMA_REGISTERS ", 1"  // only along the depth
#define WGMMA(sums, a, b, a_along_depth, b_along_depth)                                                  \
    asm volatile(SM_90A("wgmma.mma_async.sync.aligned.m64n" TEXT(WGMMA_COLUMNS)                          \
                        JOIN(wgmma_of_, OPERAND_TYPE)(a_along_depth, b_along_depth) ";")                 \
                 : WGMMA_SUMS(sums) : "l"(a), "l"(b))
#define short_float16 "f16.f16"
#define short_bfloat16 "bf16.bf16"
#define WGMMA_FROM_REGISTERS(sums, a, b, b_is_transposed)                                                \
    asm volatile(SM_90A("wgmma.mma_async.sync.aligned.m64n" TEXT(WGMMA_COLUMNS) "k16.f32." JOIN(short_, OPERAND_TYPE) " " \
                        WGMMA_REGISTERS ", 1, 1, 1, " TEXT(b_is_transposed) ";")                         \
                 : WGMMA_SUMS(sums) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define WGMMA_BEGIN() asm volatile(SM_90A("wgmma.fence.sync.aligned;") : : : "memory")
#define WGMMA_COMMIT() asm volatile(SM_90A("wgmma.commit_group.sync.aligned;") : : : "memory")
#define WGMMA_WAIT(pending) asm volatile(SM_90A("wgmma.wait_group.sync.aligned " #pending ";") : : : "memory")

// Keeps the compiler from moving a use of the sums across a wait.
#define WGMMA_PIN(sums) asm volatile("" : WGMMA_SUMS(sums) : : "memory")
