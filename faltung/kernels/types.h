// Element types, and reading and writing them 1, 2, 4, 8 or 16 at a time.
//
// A type is named as in NumPy: float16, bfloat16, float32, float64, int8 or int32. The 16-bit types are stored as
// ushort and widened to float, so they need no extension.

typedef INDEX index_t;

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; i < (int)(count); i++)
#define KERNEL __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) kernel void
#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))  // as inline PTX takes it
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define JOIN3(a, b, c) JOIN(JOIN(a, b), c)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#define stored_float16 ushort
#define stored_bfloat16 ushort
#define stored_float32 float
#define stored_float64 double
#define stored_int8 char
#define stored_int32 int
typedef struct { char first, second; } stored_int16;  // two int8, which lines.h can take as one term
#define STORED(type) JOIN(stored_, type)

// VECTOR(float, 1) is float, and VECTOR(float, 4) is float4.
#define suffix_1
#define suffix_2 2
#define suffix_4 4
#define suffix_8 8
#define suffix_16 16
#define VECTOR(scalar, n) JOIN(scalar, JOIN(suffix_, n))
#define CONVERT(scalar, n) JOIN(convert_, VECTOR(scalar, n))
#define REINTERPRET(scalar, n) JOIN(as_, VECTOR(scalar, n))

// Adjacent elements at any alignment.
#define vload1(i, p) ((p)[i])
#define vstore1(v, i, p) ((p)[i] = (v))
#ifdef POCL_DEVICE_ADDRESS_BITS  // PoCL's own functions move a vector in halves
#define VLOAD_EXPANDED(n, p) ({ __typeof__(((void)0, vload##n(0, p))) loaded_; __builtin_memcpy(&loaded_, p, sizeof loaded_); loaded_; })
#define VSTORE_EXPANDED(n, v, p) ({ const __typeof__(((void)0, vload##n(0, p))) stored_ = v; __builtin_memcpy(p, &stored_, sizeof stored_); })
#else
#define VLOAD_EXPANDED(n, p) vload##n(0, p)  // pasted at once, since the bare names may be macros
#define VSTORE_EXPANDED(n, v, p) vstore##n(v, 0, p)
#endif
#define VLOAD(n, p) VLOAD_EXPANDED(n, p)
#define VSTORE(n, v, p) VSTORE_EXPANDED(n, v, p)

#include "aligned.h"
#include "sixteen_bits.h"

// WIDEN gives the n stored elements of `type` as a vector of `scalar`.
#define widen_float16(n, v) JOIN(widen_float16_, n)(v)
#define widen_bfloat16(n, v) JOIN(widen_bfloat16_, n)(v)
#define widen_float32(n, v) (v)
#define widen_float64(n, v) (v)
#define widen_int8(n, v) (v)
#define widen_int32(n, v) (v)
#define WIDEN(type, scalar, n, v) CONVERT(scalar, n)(JOIN(widen_, type)(n, v))
#define READ(type, scalar, n, p) WIDEN(type, scalar, n, VLOAD(n, p))

// NARROW rounds to the nearest element of `type`, ties to even. Integers saturate.
#define narrow_float16(n, v) JOIN(narrow_float16_, n)(CONVERT(float, n)(v))
#define narrow_bfloat16(n, v) JOIN(narrow_bfloat16_, n)(CONVERT(float, n)(v))
#define narrow_float32(n, v) CONVERT(float, n)(v)
#define narrow_float64(n, v) CONVERT(double, n)(v)
#define narrow_int8(n, v) JOIN(CONVERT(char, n), _sat_rte)(v)
#define narrow_int32(n, v) JOIN(CONVERT(int, n), _sat_rte)(v)
#define NARROW(type, n, v) JOIN(narrow_, type)(n, v)

// Defines name(p, stride, count): n elements of `type` that lie `stride` apart, as a vector of `scalar`.
// Those from `count` on are 0, and are not read.
#define DEFINE_GATHER(name, type, scalar, n)                                                           \
    INLINE VECTOR(scalar, n) name(global const STORED(type) *p, index_t stride, index_t count) {       \
        if (stride == 1 && count >= n) return READ(type, scalar, n, p);                                \
        STORED(type) lanes[n];                                                                         \
        UNROLL for (int i = 0; i < n; i++) lanes[i] = i < count ? p[i * stride] : 0;                   \
        return READ(type, scalar, n, lanes);                                                           \
    }

// Sums of products: float, double or int.
#define sum_t STORED(SUM_TYPE)
#define multiply_add_float32 fma
#define multiply_add_float64 fma
#define multiply_add_int32(a, b, c) ((a) * (b) + (c))
#define MULTIPLY_ADD JOIN(multiply_add_, SUM_TYPE)

// The sums where a vector of int comparisons holds, and else 0.
#define mask_float32 int
#define mask_float64 long
#define mask_int32 int
#define MASKED(n, holds, sums) (CONVERT(JOIN(mask_, SUM_TYPE), n)(holds) ? (sums) : (VECTOR(sum_t, n))0)

#define lane_numbers_4 (int4)(0, 1, 2, 3)
#define lane_numbers_8 (int8)(lane_numbers_4, lane_numbers_4 + 4)
#define lane_numbers_16 (int16)(lane_numbers_8, lane_numbers_8 + 8)
#define LANE_NUMBERS(n) JOIN(lane_numbers_, n)

// Sorting a square's elements into even and odd ones, once for each bit of n, transposes it.
#define DEFINE_TRANSPOSE(name, vector_t, n)                                                              \
    INLINE void name(vector_t square[n]) {                                                               \
        UNROLL for (int bit = 1; bit < n; bit *= 2) {                                                    \
            vector_t sorted[n];                                                                          \
            EACH(i, n / 2) {                                                                             \
                sorted[i] = (vector_t)(square[2 * i].even, square[2 * i + 1].even);                      \
                sorted[i + n / 2] = (vector_t)(square[2 * i].odd, square[2 * i + 1].odd);                \
            }                                                                                            \
            EACH(i, n) square[i] = sorted[i];                                                            \
        }                                                                                                \
    }

// The position of an element of the tensor whose macros start with `name`.
#define STRIDE(name, axis) JOIN3(name, _STRIDE_, axis)
#define DISTANCE(name, g, n, c, d, h, w)                                                               \
    ((g) * STRIDE(name, 0) + (n) * STRIDE(name, 1) + (c) * STRIDE(name, 2) + (d) * STRIDE(name, 3) +   \
     (h) * STRIDE(name, 4) + (w) * STRIDE(name, 5))
#define POSITION(name, g, n, c, d, h, w) (JOIN(name, _OFFSET) + DISTANCE(name, g, n, c, d, h, w))

// The position that stands in for one outside a tensor. NVIDIA's assembler (13.0) clears a 64-bit register too late for
// its reader if a multiply-add that may be skipped lies between them. So a 0 is hidden: launches have one dimension.
#define STAND_IN(position) JOIN(STAND_IN_, INDEX)(position)
#define STAND_IN_int(position) position
#define STAND_IN_long(position) (position + (long)get_group_id(1))

// The next digit of a mixed-radix number: returns *number % radix, and leaves the quotient in *number.
INLINE index_t digit(index_t *number, index_t radix) {
    const JOIN(u, INDEX) whole = *number, quotient = whole / (JOIN(u, INDEX))radix;
    *number = quotient;
    return whole - quotient * radix;
}

// The same within a work-group, where the radix is a constant.
INLINE uint small_digit(uint *number, uint radix) {
    const uint remainder = *number % radix;
    *number /= radix;
    return remainder;
}

INLINE index_t work_item(void) { return (index_t)get_group_id(0) * GROUP_SIZE + (index_t)get_local_id(0); }
INLINE bool within(int i, int size) { return (uint)i < (uint)size; }
