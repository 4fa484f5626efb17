// widen_<type>_<n> and narrow_<type>_<n>: between n floats and the bits of n float16 or bfloat16. Part of types.h.

#define FOR_EACH_WIDTH(define) define(1, ) define(2, 2) define(4, 4) define(8, 8) define(16, 16)

#define DEFINE_BFLOAT16_WIDENING(n, suffix)                                                            \
    INLINE VECTOR(float, n) widen_bfloat16_##n(VECTOR(ushort, n) bits) {                               \
        return REINTERPRET(float, n)(CONVERT(uint, n)(bits) << 16);                                    \
    }
FOR_EACH_WIDTH(DEFINE_BFLOAT16_WIDENING)

#if HAS_PTX  // one instruction rounds two floats

#define DEFINE_BY_HALVES(name, to, from, n, fewer) \
    INLINE to##n name##_##n(from##n v) { return (to##n)(name##_##fewer(v.lo), name##_##fewer(v.hi)); }
#define DEFINE_FROM_PAIRS(name, to, from)                                                              \
    DEFINE_BY_HALVES(name, to, from, 4, 2) DEFINE_BY_HALVES(name, to, from, 8, 4) DEFINE_BY_HALVES(name, to, from, 16, 8)

#define DEFINE_NARROWING(type, spelling)                                                               \
    INLINE ushort2 narrow_##type##_2(float2 v) {                                                       \
        uint pair;                                                                                     \
        asm("cvt.rn." spelling "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(v.x), "f"(v.y));                \
        return as_ushort2(pair);                                                                       \
    }                                                                                                  \
    INLINE ushort narrow_##type##_1(float v) { return narrow_##type##_2((float2)v).x; }                \
    DEFINE_FROM_PAIRS(narrow_##type, ushort, float)
DEFINE_NARROWING(float16, "f16")
DEFINE_NARROWING(bfloat16, "bf16")

INLINE float widen_float16_1(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
DEFINE_BY_HALVES(widen_float16, float, ushort, 2, 1)
DEFINE_FROM_PAIRS(widen_float16, float, ushort)

#else

#define DEFINE_PORTABLE_CONVERSIONS(n, suffix)                                                         \
    INLINE VECTOR(float, n) widen_float16_##n(VECTOR(ushort, n) bits) {                                \
        return vload_half##suffix(0, (const half *)&bits);                                             \
    }                                                                                                  \
    INLINE VECTOR(ushort, n) narrow_float16_##n(VECTOR(float, n) value) {                              \
        VECTOR(ushort, n) bits;                                                                        \
        vstore_half##suffix##_rte(value, 0, (half *)&bits);                                            \
        return bits;                                                                                   \
    }                                                                                                  \
    INLINE VECTOR(ushort, n) narrow_bfloat16_##n(VECTOR(float, n) value) {                             \
        const VECTOR(uint, n) bits = REINTERPRET(uint, n)(value);                                      \
        const VECTOR(uint, n) to_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;                  \
        return CONVERT(ushort, n)(value != value ? (VECTOR(uint, n))0x7fc0u : to_even);                \
    }
FOR_EACH_WIDTH(DEFINE_PORTABLE_CONVERSIONS)

#endif
