// Copies a tensor into a layout with its channels last and padded to whole vectors of 8.
//
// Tile   A work-item turns a block of 8 channels by LANES elements of the source's fastest axis. SHARERS neighbouring
//        work-items take neighbouring channels, so that both reads and writes fill whole sectors.
#include "walk.h"

#define LANES OUT_LANES

typedef STORED(OUT_TYPE) element_t;

KERNEL repack(global const element_t *restrict source, EPILOGUE_PARAMETERS) {
    Run run = run_at(sizes, work_item() / SHARERS, LANES);
    run.at[2] = (run.at[2] * SHARERS + work_item() % SHARERS) * 8;
    if (!run.count || run.at[2] >= CHANNELS) return;
    element_t block[8][LANES];
    UNROLL for (int c = 0; c < 8; c++) {
        global const element_t *first = source + RUN_POSITION(SOURCE, run) + c * SOURCE_STRIDE_2;
        VSTORE(LANES, run.at[2] + c < CHANNELS ? ALIGNED(global const, STORED(OUT_TYPE), LANES, first) : (element_t)0, block[c]);
    }
    UNROLL for (int i = 0; i < LANES; i++) {
        element_t channels[8];
        UNROLL for (int c = 0; c < 8; c++) channels[c] = block[c][i];
        ALIGNED(global, STORED(OUT_TYPE), 8, out + RUN_POSITION(OUT, run) + i * STRIDE(OUT, AXIS_5)) = vload8(0, channels);
    }
}
