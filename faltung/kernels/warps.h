// What NVIDIA's warps can do from Ampere on: exchanges, copies that need no waiting, and matrix products.
#include "types.h"

// The same in all threads of a warp, in a way that the compiler can see.
INLINE uint from_first_lane(uint value) {
    uint first;
    asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(first) : "r"(value));
    return first;
}

INLINE uint warp_index(void) { return from_first_lane(get_local_id(0) / 32); }

INLINE uint from_lane_xor(uint value, uint mask) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(mask));
    return value;
}

INLINE void meet_warp(void) { asm volatile("bar.warp.sync -1;" : : : "memory"); }

// Shares out `count` numbers so that a warp leaves the loop as one. Where its threads left one by one at the end of an
// outer loop, NVIDIA's assembler has failed to join them again, and the next matrix load faulted.
#define IN_WARPS(i, first, count, step) for (uint i = (first); i < CEIL_DIV(count, 32) * 32; i += (step)) if (i < (count))

// A macro, since the size must be a constant. If not `inside`, nothing is read, and the target becomes 0.
#define START_COPY(caching, bytes, to, from, inside)                                                     \
    asm volatile("cp.async." caching ".shared.global [%0], [%1], %2, %3;"                                \
                 : : "r"(LOCAL_ADDRESS(to)), "l"((ulong)(from)), "n"(bytes), "r"((inside) ? bytes : 0))

INLINE void start_copy(local void *to, global const void *from, int bytes, bool inside) {
    if (bytes == 16) START_COPY("cg", 16, to, from, inside);
    if (bytes == 8) START_COPY("ca", 8, to, from, inside);
    if (bytes == 4) START_COPY("ca", 4, to, from, inside);
}

#define COMMIT_COPIES() asm volatile("cp.async.commit_group;" : : : "memory")
#define WAIT_FOR_COPIES(pending) asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory")

// Four matrices of 8 x 16 bytes. Each lane gives the address of one row; lanes 8 * i to 8 * i + 7 those of matrix i.
#define DEFINE_MATRIX_LOAD(name, manner)                                                                 \
    INLINE uint4 name(uint address) {                                                                    \
        uint a, b, c, d;                                                                                 \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" manner ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address));                               \
        return (uint4)(a, b, c, d);                                                                      \
    }
DEFINE_MATRIX_LOAD(load_plain, "")
DEFINE_MATRIX_LOAD(load_transposed, ".trans")

INLINE uint4 load_matrices(uint address, bool transposed) { return transposed ? load_transposed(address) : load_plain(address); }

// sums (16 x 8) += a (16 rows of 32 bytes) * b. A lane holds rows lane / 4 + {0, 8} of columns 2 * (lane % 4) + {0, 1}.
#define mma_of_float16 "k16.row.col.f32.f16.f16.f32"
#define mma_of_bfloat16 "k16.row.col.f32.bf16.bf16.f32"
#define mma_of_int8 "k32.row.col.s32.s8.s8.s32"
#define held_float32 "+f"
#define held_int32 "+r"
#define HELD(sum) JOIN(held_, SUM_TYPE)(sum)

INLINE void mma(sum_t sums[4], uint4 a, uint2 b) {
    asm volatile("mma.sync.aligned.m16n8" JOIN(mma_of_, OPERAND_TYPE) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : HELD(sums[0]), HELD(sums[1]), HELD(sums[2]), HELD(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}
