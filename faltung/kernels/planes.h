// Splitting float32 into PLANES tensors of bfloat16, PLANE_STRIDE apart, for tensor cores. Three add up to it exactly.
#include "epilogue.h"

// Rounding more than the largest bfloat16 would give infinity, so what is beyond that goes to the last plane.
#define DEFINE_PLANE_STORE(name, n)                                                                      \
    INLINE void name(VECTOR(float, n) rest, global ushort *first, const Sizes sizes) {                   \
        const float largest = as_float(0x7f7f0000);                                                      \
        UNROLL for (int plane = 0; plane < PLANES; plane++) {                                            \
            const VECTOR(ushort, n) part = NARROW(bfloat16, n, plane == PLANES - 1 ? rest : fmin(fmax(rest, -largest), largest)); \
            STORE_ALIGNED(bfloat16, n, part, first + plane * PLANE_STRIDE);                              \
            rest -= WIDEN(bfloat16, float, n, part);                                                     \
        }                                                                                                \
    }
