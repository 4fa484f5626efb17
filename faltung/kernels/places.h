// Where the elements of a product's operands are, for kernels that load them by address.
//
// The element at two indices is at the sum of their Places. An operand's tensor has the macros of A or of B.
#include "product.h"

typedef struct { index_t position; int d, h, w; } __attribute__((aligned(16))) Place;

#define FAR_OUTSIDE (-(1 << 30))

// One of a tensor's two Places holds its offset and its group.
#define DEFINE_PLACES(name)                                                                              \
    INLINE Place name##_image_pixel(const Sizes sizes, Part part, index_t i) {                           \
        const Digits at = pixel_digits(sizes, i);                                                        \
        const int d = at.d * STEP_D, h = at.h * STEP_H, w = at.w * STEP_W;                               \
        return (Place){POSITION(name, part.group, at.lead, 0, d, h, w), d, h, w};                        \
    }                                                                                                    \
    INLINE Place name##_image_tap(const Sizes sizes, Part part, index_t i) {                             \
        const Digits at = tap_in_image(sizes, part, tap_digits(sizes, part, i));                         \
        return (Place){DISTANCE(name, 0, 0, at.lead, at.d, at.h, at.w), at.d, at.h, at.w};               \
    }                                                                                                    \
    INLINE Place name##_weights_filter(const Sizes sizes, Part part, index_t k) {                        \
        return (Place){POSITION(name, part.group, k, 0, 0, 0, 0), 0, 0, 0};                              \
    }                                                                                                    \
    INLINE Place name##_weights_tap(const Sizes sizes, Part part, index_t i) {                           \
        const Digits at = tap_in_weights(sizes, part, tap_digits(sizes, part, i));                       \
        return (Place){DISTANCE(name, 0, 0, at.lead, at.d, at.h, at.w), 0, 0, 0};                        \
    }                                                                                                    \
    INLINE Place name##_features_filter(const Sizes sizes, Part part, index_t k) {                       \
        return (Place){POSITION(name, part.group, 0, k, 0, 0, 0), 0, 0, 0};                              \
    }                                                                                                    \
    INLINE Place name##_features_pixel(const Sizes sizes, Part part, index_t i) {                        \
        const Digits at = pixel_digits(sizes, i);                                                        \
        return (Place){DISTANCE(name, 0, at.lead, 0, at.d, at.h, at.w), 0, 0, 0};                        \
    }
DEFINE_PLACES(A)
DEFINE_PLACES(B)

#define PLACE_FUNCTION(name, axis) JOIN3(name##_, JOIN(name##_TENSOR, _), axis)

// The Place of a row of A or a column of B. One past the edge repeats the last run of `lanes`, and is never stored.
INLINE Place outer_place(const Sizes sizes, Job job, bool of_a, index_t i, int lanes) {
    if (of_a) return PLACE_FUNCTION(A, ROW)(sizes, job.part, min(job.row + i, (index_t)(EXTENT(ROW, job.part) - 1) & -lanes));
    return PLACE_FUNCTION(B, COLUMN)(sizes, job.part, min(job.column + i, (index_t)(EXTENT(COLUMN, job.part) - 1) & -lanes));
}

// Past the job's depth, every element is outside.
INLINE Place depth_place(const Sizes sizes, Job job, bool of_a, index_t i) {
    if (i >= job.last) return (Place){STAND_IN(0), 0, 0, FAR_OUTSIDE};
    return of_a ? PLACE_FUNCTION(A, DEPTH)(sizes, job.part, i) : PLACE_FUNCTION(B, DEPTH)(sizes, job.part, i);
}

// Whether the element with these coordinates, scalars or vectors of n, is read. Others are 0.
#define BELOW(n, i, size) (REINTERPRET(uint, n)(i) < (uint)(size))
#define WITHIN_BORDER(n, axis, i) (BORDER_##axis ? BELOW(n, i, axis) : (VECTOR(int, n))-1)
#define IS_INSIDE(n, bordered, d, h, w) \
    ((bordered) ? BELOW(n, w, W) & WITHIN_BORDER(n, H, h) & WITHIN_BORDER(n, D, d) : (w) >= 0)
#define IS_READ(operand, outer, depth) IS_INSIDE(1, operand.bordered, outer.d + depth.d, outer.h + depth.h, outer.w + depth.w)
