// As add_splits.cl, from partial sums with their channels last to a dense result with its TAPS last.
//
// Tile   A work-item sums one tap of four channels. Its work-group has whole filter planes, which are adjacent in the
//        result, and turns them in local memory.
#include "walk.h"

KERNEL add_and_turn(global const sum_t *restrict partials, EPILOGUE_PARAMETERS) {
    local sum_t turned[4 * GROUP_SIZE] __attribute__((aligned(32)));
    const uint member = get_local_id(0);
    Run run = run_at(sizes, work_item(), 1);
    run.at[2] *= 4;
    sums_t sums = 0;
    _Pragma("unroll 4") for (index_t split = 0; split < SPLITS * run.count; split++)
        sums += LOAD_ALIGNED(SOURCE_TYPE, 4, partials + RUN_POSITION(SOURCE, run) + split * SPLIT_STRIDE);
    local sum_t *first = turned + member / TAPS * 4 * TAPS + member % TAPS;
    first[0] = sums.x, first[TAPS] = sums.y, first[2 * TAPS] = sums.z, first[3 * TAPS] = sums.w;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (run.count) STORE_ALIGNED(OUT_TYPE, 4, NARROW(OUT_TYPE, 4, ALIGNED(local, sum_t, 4, turned + 4 * member)), out + OUT_OFFSET + 4 * work_item());
}
