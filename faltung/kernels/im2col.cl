// Between an image and its patches, a tensor (g, n, tap, o, p, q). A work-item owns one element of the result.
#include "walk.h"

#define TAP_INDEX(c, t, r, s) (CHANNELS_LAST ? (((t) * R + (r)) * S + (s)) * C + (c) : (((c) * T + (t)) * R + (r)) * S + (s))

#if TO_PATCHES

KERNEL im2col(global const STORED(SOURCE_TYPE) *restrict image, EPILOGUE_PARAMETERS) {
    const Run run = run_at(sizes, work_item(), 1);
    if (!run.count) return;
    index_t tap = run.at[2];
    const index_t last = CHANNELS_LAST ? digit(&tap, C) : 0;
    const int w = run.at[5] * STEP_W - PAD_W + digit(&tap, S) * DILATION_W;
    const int h = run.at[4] * STEP_H - PAD_H + digit(&tap, R) * DILATION_H;
    const int d = run.at[3] * STEP_D - PAD_D + digit(&tap, T) * DILATION_D;
    const index_t position = POSITION(SOURCE, run.at[0], run.at[1], CHANNELS_LAST ? last : tap, d, h, w);
    out[RUN_POSITION(OUT, run)] = within(d, D) && within(h, H) && within(w, W) ? image[position] : 0;
}

#else

// The pixels whose window spans position i. Those for which it falls between two taps are skipped.
#define EACH_PIXEL(pixel, tap, i, axis, pixels, taps)                                                    \
    for (int pixel = CEIL_DIV(max((int)((i) + PAD_##axis - ((taps) - 1) * DILATION_##axis), 0), STEP_##axis); \
         pixel < pixels && pixel * STEP_##axis <= (i) + PAD_##axis; pixel++)                             \
        for (int reach = (i) + PAD_##axis - pixel * STEP_##axis, tap = reach / DILATION_##axis; tap * DILATION_##axis == reach; tap++)

KERNEL im2col(global const sum_t *restrict patches, EPILOGUE_PARAMETERS) {
    const Run run = run_at(sizes, work_item(), 1);
    if (!run.count) return;
    sum_t sum = 0;
    EACH_PIXEL(o, t, run.at[3], D, O, T) EACH_PIXEL(p, r, run.at[4], H, P, R) EACH_PIXEL(q, s, run.at[5], W, Q, S)
        sum += patches[POSITION(SOURCE, run.at[0], run.at[1], TAP_INDEX(run.at[2], t, r, s), o, p, q)];
    store_run(EPILOGUE_ARGUMENTS, run, sum);
}

#endif
