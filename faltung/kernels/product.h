// A convolution as matrix products, out[row, column] = sum over depth of a[row, depth] * b[column, depth].
//
// Three axes take those three roles: pixel = (n, o, p, q), tap = (c, t, r, s) and filter = k. Each tensor spans two:
//
//   image[pixel, tap]        x, or dy in the data gradient. Never stored as a matrix; 0 outside its borders.
//   weights[filter, tap]     w. The data gradient sees it with k and c exchanged.
//   features[pixel, filter]  y or dy, or dx in the data gradient.
//
// The host names the axes ROW, COLUMN and DEPTH, and the operands A and B. The third tensor is the result.
// There is one product, a Part, for each group and phase. windows.h explains phases.
//
// Invariants
//   - All phases share one grid of pixels, whose rows may be padded. A pixel that overhangs the result has no Target.
//   - Each tap's channels are padded to C_PADDED, and those past C have no Target.
#include "windows.h"

typedef struct { index_t group; Window d, h, w; } Part;

#define extent_pixel(part) (N * O * P * Q)
#define extent_tap(part) (C_PADDED * (part).d.taps * (part).h.taps * (part).w.taps)
#define extent_filter(part) K
#define EXTENT(axis, part) JOIN(extent_, axis)(part)

// What one work-group computes: a tile of one part, summed over one split of the depth.
typedef struct { Part part; index_t row, column, split, first, last; } Job;

// A tile's phases are neighbours, and share the image. They differ in length, so where work-groups take jobs in turn,
// their order rotates every PHASE_PERIOD tiles.
INLINE Job job_at(const Sizes sizes, index_t number) {
    const index_t phases = LIVE_PHASES_D * LIVE_PHASES_H * LIVE_PHASES_W;
    index_t phase = digit(&number, phases);
#ifdef PHASE_PERIOD
    phase = (phase + number / PHASE_PERIOD) % phases;
#endif
    Job job;
    job.part.w = WINDOW(W, S, digit(&phase, LIVE_PHASES_W));
    job.part.h = WINDOW(H, R, digit(&phase, LIVE_PHASES_H));
    job.part.d = WINDOW(D, T, phase);
    if (ROWS_FIRST) job.row = digit(&number, ROW_TILES) * TILE_ROWS;
    job.column = digit(&number, COLUMN_TILES) * TILE_COLUMNS;
    if (!ROWS_FIRST) job.row = digit(&number, ROW_TILES) * TILE_ROWS;
    job.split = digit(&number, SPLITS);
    job.part.group = number;
    job.first = job.split * SPLIT_DEPTH;
    job.last = min(job.first + SPLIT_DEPTH, (index_t)EXTENT(DEPTH, job.part));
    return job;
}

// An index along the pixel axis, (n, o, p, q), or along the tap axis, (c, t, r, s).
typedef struct { index_t lead; int d, h, w; } Digits;

INLINE Digits pixel_digits(const Sizes sizes, index_t i) {
    if (IS_ONE_ROW) return (Digits){i >= Q, 0, 0, i >= Q ? 0 : i};
    const int q = digit(&i, Q), p = digit(&i, P), o = digit(&i, O);
    const Digits digits = {i, o, p, q};
    return digits;
}

INLINE Digits tap_digits(const Sizes sizes, Part part, index_t i) {
    const index_t c = CHANNELS_LAST ? digit(&i, C_PADDED) : 0;
    const int s = digit(&i, max(part.w.taps, 1)), r = digit(&i, max(part.h.taps, 1)), t = digit(&i, max(part.d.taps, 1));
    const Digits digits = {CHANNELS_LAST ? c : i, t, r, s};
    return digits;
}

// Where the part's tap lies in the whole filter, and where it meets the image for pixel 0.
INLINE Digits tap_in_weights(const Sizes sizes, Part part, Digits tap) {
    const Digits digits = {tap.lead, part.d.first_tap + tap.d * SKIP_D, part.h.first_tap + tap.h * SKIP_H,
                           part.w.first_tap + tap.w * SKIP_W};
    return digits;
}

INLINE Digits tap_in_image(const Sizes sizes, Part part, Digits tap) {
    const Digits digits = {tap.lead, part.d.shift + tap.d * TAP_STEP(D), part.h.shift + tap.h * TAP_STEP(H),
                           part.w.shift + tap.w * TAP_STEP(W)};
    return digits;
}

// An index's share of the result's Site. `count` indices from this one on lie evenly spaced in the result.
typedef struct { Site site; index_t count; } Target;

INLINE Target target_of_pixel(const Sizes sizes, Part part, index_t i) {
    const Digits at = pixel_digits(sizes, i);
    const int d = at.d * PHASES_D, h = at.h * PHASES_H, w = at.w * PHASES_W;
    Target target = {site_at(sizes, 0, at.lead, 0, d, h, w), at.lead >= N ? 0 : IS_ONE_ROW ? Q - i : RESULT_RUN - i % RESULT_RUN};
    if (GRID_OVERHANGS) {
        const bool inside = at.lead < N && d + part.d.phase < RESULT_D && h + part.h.phase < RESULT_H;
        target.count = inside ? max((int)CEIL_DIV(RESULT_W - w - part.w.phase, PHASES_W), 0) : 0;
    }
    return target;
}

INLINE Target target_of_tap(const Sizes sizes, Part part, index_t i) {
    const Digits at = tap_digits(sizes, part, i);
    const index_t count = C_PADDED > C ? max(C - at.lead, (index_t)0) : RESULT_RUN - i % RESULT_RUN;
    const Target target = {site_at(sizes, 0, 0, at.lead, at.d, at.h, at.w), i < extent_tap(part) ? count : 0};
    return target;
}

INLINE Target target_of_filter(const Sizes sizes, Part part, index_t k) {
    const Site site = RESULT_IS_WEIGHTS ? site_at(sizes, 0, k, 0, 0, 0, 0) : site_at(sizes, 0, 0, k, 0, 0, 0);
    const Target target = {site, max(K - k, (index_t)0)};
    return target;
}

// The row's Target holds the shares of the part and the split too.
INLINE Target row_target(const Sizes sizes, Job job, index_t row) {
    const Part part = job.part;
    Target target = JOIN(target_of_, ROW)(sizes, part, row);
    target.site = site_add(target.site, site_at(sizes, part.group, 0, 0, part.d.phase, part.h.phase, part.w.phase));
    target.site.out += job.split * SPLIT_STRIDE;
    return target;
}

INLINE Target column_target(const Sizes sizes, Job job, index_t column) {
    return JOIN(target_of_, COLUMN)(sizes, job.part, column);
}
#define COLUMN_STEP(job) column_target(sizes, job, 1).site
#define ROW_STEP(job) JOIN(target_of_, ROW)(sizes, job.part, 1).site
