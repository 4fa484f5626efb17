// Measures a result against the reference's without leaving the device. reference/accuracy.py has the limits.
//
// Tile   A work-group walks GROUP_SIZE * COUNT elements of the reference, which has no gaps, and each work-item
//        writes one summary. The host merges them.
// Axes   Sorted by the host into memory order, slowest first.
#include "types.h"

typedef struct { float squares, peak, worst, unused; long worst_position; } Summary;

INLINE index_t actual_position(const Sizes sizes, index_t i) {
#if ACTUAL_IS_DENSE
    return ACTUAL_OFFSET + i;
#else
    const index_t f = digit(&i, EXTENT_5), e = digit(&i, EXTENT_4), d = digit(&i, EXTENT_3);
    const index_t c = digit(&i, EXTENT_2), b = digit(&i, EXTENT_1);
    return POSITION(ACTUAL, i, b, c, d, e, f);
#endif
}

KERNEL compare(global const STORED(ACTUAL_TYPE) *actual, global const STORED(EXPECTED_TYPE) *expected,
               global Summary *summaries, const Sizes sizes) {
    const index_t first = (index_t)get_group_id(0) * GROUP_SIZE * COUNT + (index_t)get_local_id(0);
    Summary summary = {0, 0, -1, 0, 0};
    for (index_t i = first; i < min(first + GROUP_SIZE * COUNT, ELEMENTS); i += GROUP_SIZE) {
        const REAL got = READ(ACTUAL_TYPE, REAL, 1, actual + actual_position(sizes, i));
        const REAL wanted = READ(EXPECTED_TYPE, REAL, 1, expected + i);
        const bool same = got == wanted || (isnan(got) && isnan(wanted));
        const REAL difference = same ? 0 : isfinite(got - wanted) ? fabs(got - wanted) : INFINITY;
        const float share = same ? 0 : isinf(difference) ? INFINITY : difference / (RELATIVE * fabs(wanted) + ABSOLUTE);
        summary.squares += (float)(difference / SCALE) * (float)(difference / SCALE);
        if (isfinite(got) && isfinite(wanted)) summary.peak = fmax(summary.peak, (float)(fmax(fabs(got), fabs(wanted)) / SCALE));
        if (share > summary.worst) summary.worst = share, summary.worst_position = i;
    }
    summaries[work_item()] = summary;
}
