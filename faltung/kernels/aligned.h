// Moving n elements of a type in one instruction, where the host has shown them to be aligned. Part of types.h.
//
// Compilers cut a vector of more than four narrow elements into pieces, and a store of part of a sector is several
// times slower than a whole one. So such vectors move as words.

#define ALIGNED(space, scalar, n, p) (*(space VECTOR(scalar, n) *)(p))

#define DEFINE_WORD_ACCESS(scalar, n, words)                                                             \
    INLINE scalar##n load_##scalar##_##n(global const scalar *p) { return as_##scalar##n(load_words_##words(p)); } \
    INLINE void store_##scalar##_##n(scalar##n v, global scalar *p) { store_words_##words(as_uint##words(v), p); }
#define DEFINE_PLAIN_ACCESS(scalar, n)                                                                   \
    INLINE VECTOR(scalar, n) load_##scalar##_##n(global const scalar *p) { return ALIGNED(global const, scalar, n, p); } \
    INLINE void store_##scalar##_##n(VECTOR(scalar, n) v, global scalar *p) { ALIGNED(global, scalar, n, p) = v; }
#define DEFINE_NARROW_ACCESS(scalar) DEFINE_PLAIN_ACCESS(scalar, 1) DEFINE_PLAIN_ACCESS(scalar, 2) DEFINE_PLAIN_ACCESS(scalar, 4)
#define DEFINE_WIDE_ACCESS(scalar) DEFINE_NARROW_ACCESS(scalar) DEFINE_PLAIN_ACCESS(scalar, 8) DEFINE_PLAIN_ACCESS(scalar, 16)

#if HAS_PTX  // which the compiler cannot turn back into narrow elements
INLINE uint2 load_words_2(global const void *p) {
    uint a, b;
    asm("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(a), "=r"(b) : "l"((ulong)p));
    return (uint2)(a, b);
}
INLINE uint4 load_words_4(global const void *p) {
    uint a, b, c, d;
    asm("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"((ulong)p));
    return (uint4)(a, b, c, d);
}
INLINE void store_words_2(uint2 v, global void *p) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" : : "l"((ulong)p), "r"(v.x), "r"(v.y));
}
INLINE void store_words_4(uint4 v, global void *p) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" : : "l"((ulong)p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
#else
#define load_words_2(p) ALIGNED(global const, uint, 2, p)
#define load_words_4(p) ALIGNED(global const, uint, 4, p)
#define store_words_2(v, p) ALIGNED(global, uint, 2, p) = v
#define store_words_4(v, p) ALIGNED(global, uint, 4, p) = v
#endif

DEFINE_NARROW_ACCESS(char) DEFINE_WORD_ACCESS(char, 8, 2) DEFINE_WORD_ACCESS(char, 16, 4)
DEFINE_NARROW_ACCESS(ushort) DEFINE_WORD_ACCESS(ushort, 8, 4) DEFINE_PLAIN_ACCESS(ushort, 16)
DEFINE_WIDE_ACCESS(int)
DEFINE_WIDE_ACCESS(float)
#ifdef cl_khr_fp64
DEFINE_WIDE_ACCESS(double)
#endif

// Asks for the line of memory at an address, in the second cache.
#if HAS_PTX
#define PREFETCH(address) asm volatile("prefetch.global.L2 [%0];" : : "l"((ulong)(address)))
#elif PREFETCHES
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define PREFETCH(address)
#endif

#define LOAD_ALIGNED(type, n, p) JOIN3(load_, STORED(type), JOIN(_, n))(p)
#define STORE_ALIGNED(type, n, v, p) JOIN3(store_, STORED(type), JOIN(_, n))(v, p)
