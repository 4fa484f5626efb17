// widen_<type>_<n> and narrow_<type>_<n>: between n floats and the bits of n float16 or bfloat16. Part of types.h.

#if HAS_PTX  // pairs stay in their words, and one instruction rounds two floats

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

INLINE float2 pair_of_bfloat16(uint word) { return as_float2((uint2)(word << 16, word & 0xffff0000u)); }
INLINE float2 pair_of_float16(uint word) {
    float low, high;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }" : "=f"(low), "=f"(high) : "r"(word));
    return (float2)(low, high);
}

#define DEFINE_WIDENING(name, pair_of)                                                                   \
    INLINE float name##_1(ushort v) { return pair_of(v).x; }                                             \
    INLINE float2 name##_2(ushort2 v) { return pair_of(as_uint(v)); }                                    \
    INLINE float4 name##_4(ushort4 v) { return (float4)(pair_of(as_uint2(v).x), pair_of(as_uint2(v).y)); } \
    INLINE float8 name##_8(ushort8 v) { return (float8)(name##_4(as_ushort4(as_uint4(v).lo)), name##_4(as_ushort4(as_uint4(v).hi))); } \
    DEFINE_BY_HALVES(name, float, ushort, 16, 8)
DEFINE_WIDENING(widen_float16, pair_of_float16)
DEFINE_WIDENING(widen_bfloat16, pair_of_bfloat16)

#else

#define DEFINE_PORTABLE_CONVERSIONS(n, suffix)                                                         \
    INLINE VECTOR(float, n) widen_float16_##n(VECTOR(ushort, n) bits) {                                \
        return vload_half##suffix(0, (const half *)&bits);                                             \
    }                                                                                                  \
    INLINE VECTOR(float, n) widen_bfloat16_##n(VECTOR(ushort, n) bits) {                               \
        return REINTERPRET(float, n)(CONVERT(uint, n)(bits) << 16);                                    \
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
#define FOR_EACH_WIDTH(define) define(1, ) define(2, 2) define(4, 4) define(8, 8) define(16, 16)
FOR_EACH_WIDTH(DEFINE_PORTABLE_CONVERSIONS)

#endif
