// Copies a tensor into a layout with its channels last and padded to whole chunks.
//
// Tile    A work-item turns a block of CHUNK channels by LANES elements of the source's fastest axis. SHARERS neighbouring
//         work-items take neighbouring channels, so that both reads and writes fill whole sectors.
// Groups  Weights may be merged, MERGED groups into one, whose filters are 0 for the other groups' channels.
#include "planes.h"
#include "walk.h"

#define LANES OUT_LANES

typedef STORED(SOURCE_TYPE) element_t;

#if PLANES > 1
DEFINE_PLANE_STORE(store_channels, CHUNK)
#else
#define store_channels(channels, first, sizes) STORE_ALIGNED(OUT_TYPE, CHUNK, channels, first)
#endif

KERNEL repack(global const element_t *restrict source, EPILOGUE_PARAMETERS) {
    Run run = run_at(sizes, work_item() / SHARERS, LANES);
    run.at[2] = (run.at[2] * SHARERS + work_item() % SHARERS) * CHUNK;
    if (!run.count || run.at[2] >= OUT_CHANNELS) return;
    Run from = run;
    if (MERGED > 1) {
        const index_t member = run.at[1] / FILTERS;
        from.at[0] = run.at[0] * MERGED + member, from.at[1] -= member * FILTERS, from.at[2] -= member * CHANNELS;
    }
#if SOURCE_ALIGNED  // its channels are last already
    element_t whole[CHUNK];
    VSTORE(CHUNK, LOAD_ALIGNED(SOURCE_TYPE, CHUNK, source + RUN_POSITION(SOURCE, from)), whole);
    store_channels(VLOAD(CHUNK, whole), out + RUN_POSITION(OUT, run), sizes);
#else
    element_t block[CHUNK][LANES];
    UNROLL for (int c = 0; c < CHUNK; c++) {
        const bool inside = from.at[2] + c >= 0 && from.at[2] + c < CHANNELS;
        const index_t position = inside ? RUN_POSITION(SOURCE, from) + c * SOURCE_STRIDE_2 : STAND_IN(SOURCE_OFFSET);
        const VECTOR(STORED(SOURCE_TYPE), LANES) loaded = LOAD_ALIGNED(SOURCE_TYPE, LANES, source + position);
        VSTORE(LANES, inside ? loaded : (element_t)0, block[c]);
    }
    UNROLL for (int i = 0; i < LANES; i++) {
        element_t channels[CHUNK];
        UNROLL for (int c = 0; c < CHUNK; c++) channels[c] = block[c][i];
        store_channels(VLOAD(CHUNK, channels), out + (RUN_POSITION(OUT, run) + i * STRIDE(OUT, AXIS_5)), sizes);
    }
#endif
}
