// Winograd's transforms. Each is to = MATRIX_H * from * MATRIX_W transposed, from FROM_H x FROM_W values to TO_H x TO_W.
//
// Blocks   In a tensor of images, a block's values lie GAP apart, and are 0 outside the borders. GAP blocks interleave,
//          and the next ones start STEP values later. In a tensor of points, they lie along the group axis, G apart.
#include "types.h"

#define IN_IMAGE(axis, block, i) (((block) / GAP_##axis * STEP_##axis + (i)) * GAP_##axis + (block) % GAP_##axis - PAD_##axis)

// Defines name(factors, values, count), which leaves out the factors that are known to be 0 if `skips`.
#define DEFINE_COMBINATION(name, scalar, vector_t, skips)                                                \
    INLINE vector_t name(const scalar *factors, const vector_t *values, int count) {                     \
        vector_t sum = -0.0f;                                                                            \
        EACH(i, count) if (!(skips) || factors[i] != 0) sum = fma((vector_t)factors[i], values[i], sum); \
        return sum;                                                                                      \
    }
