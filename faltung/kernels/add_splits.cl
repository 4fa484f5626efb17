// The result from the partial sums of SPLITS splits, which lie SPLIT_STRIDE apart. With one, a plain copy.
//
// Tile   SHARERS work-items own a run of OUT_LANES sums. They take turns at the splits, and the first adds up what
//        they found, in a fixed order.
#include "walk.h"

#define RUNS (GROUP_SIZE / SHARERS)

DEFINE_GATHER(gather_partials, SOURCE_TYPE, sum_t, OUT_LANES)

KERNEL add_splits(global const STORED(SOURCE_TYPE) *restrict partials, EPILOGUE_PARAMETERS) {
    const int member = get_local_id(0), sharer = member / RUNS;
    const Run run = run_at(sizes, (index_t)get_group_id(0) * RUNS + member % RUNS, OUT_LANES);
    sums_t sums = 0;
    if (run.count) {
        _Pragma("unroll 4") for (index_t split = sharer; split < SPLITS; split += SHARERS) {
            global const STORED(SOURCE_TYPE) *first = partials + RUN_POSITION(SOURCE, run) + split * SPLIT_STRIDE;
            sums += SOURCE_ALIGNED ? WIDEN(SOURCE_TYPE, sum_t, OUT_LANES, LOAD_ALIGNED(SOURCE_TYPE, OUT_LANES, first))
                                   : gather_partials(first, STRIDE(SOURCE, AXIS_5), run.count);
        }
    }
#if SHARERS > 1
    local sums_t shares[GROUP_SIZE];
    shares[member] = sums;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (sharer) return;
    for (int other = 1; other < SHARERS; other++) sums += shares[member + other * RUNS];
#endif
    store_run(EPILOGUE_ARGUMENTS, run, sums);
}
