// How the sums of patch_mma.cl leave a warp.
//
// Columns  are (phase, filter). They are dealt to the blocks so that a lane holds RUN neighbours, as it holds
//          neighbouring pixels of one row.
// Stores   Where a lane's runs would fill only parts of sectors, the tile's results are gathered in local memory first.
#include "fragments.h"

#define COLUMNS (K * PHASES_D * PHASES_H * PHASES_W)
#define RUN_BLOCKS (BLOCKS_N < 4 ? BLOCKS_N : 4)
#define RUN (2 * RUN_BLOCKS)
#define RUN_STEP site_at(sizes, 0, 0, RESULT_CHANNELS_LAST, 0, 0, !RESULT_CHANNELS_LAST)

typedef struct { uint k, w, h, d; } Column;

INLINE Column column_at(uint number) {
    const uint k = small_digit(&number, K), w = small_digit(&number, PHASES_W), h = small_digit(&number, PHASES_H);
    return (Column){k, w, h, number};
}

// An element of the tile's share of the result.
typedef struct { int g, k, d, h, w; } Place;

INLINE bool locate(Site *site, Place at, Corner tile, int first_k, const Sizes sizes) {
    const int d = tile.d * PHASES_D + at.d, h = tile.h * PHASES_H + at.h, w = tile.w * PHASES_W + at.w;
    *site = site_at(sizes, tile.g + at.g, tile.n, first_k + at.k, d, h, w);
    return (tile.g + at.g < G) & (first_k + at.k < K) & (d < RESULT_D) & (h < RESULT_H) & (w < RESULT_W);
}

// Without an epilogue, sums are rounded on their way into local memory.
#if HAS_EPILOGUE
#define kept_t float
#define KEPT(n, sums) (sums)
#else
#define kept_t ushort
#define KEPT(n, sums) NARROW(OUT_TYPE, n, sums)
#endif
#define TILE_K (TILE_N < K ? TILE_N : K)

INLINE int index_of_result(Place at) {
    const int row = (at.d * TILE_H * PHASES_H + at.h) * RESULT_ROW_PITCH, channel = at.g * TILE_K + at.k;
    return row + (RESULT_CHANNELS_LAST ? at.w * TILE_G * TILE_K + channel : channel * RESULT_PLANE_PITCH + at.w);
}

// Moves whole words, which a compiler does not take apart.
INLINE void move_kept(local kept_t *in_local, kept_t *in_private, int count, bool to_local) {
#define MOVE(type)                                                                                       \
    if (count * sizeof(kept_t) == sizeof(type)) {                                                        \
        if (to_local) *(local type *)in_local = *(type *)in_private;                                     \
        else *(type *)in_private = *(local type *)in_local;                                              \
    }
    MOVE(ushort) MOVE(uint) MOVE(uint2) MOVE(uint4) MOVE(uint8)
}

// Hands on a lane's sums, in runs of TASK_LANES along the filters or along the row. `first` has its first pixel.
INLINE void finish_task(float sums[RUN_W][4 * BLOCKS_N], local kept_t *results, Place first, Corner tile, uint first_k,
                        uint first_column, EPILOGUE_PARAMETERS) {
    UNROLL for (int j = 0; j < 2 * BLOCKS_N; j += RESULT_CHANNELS_LAST ? TASK_LANES : 1) {
        const uint number = first_column + j / RUN * 4 * RUN + j % RUN;
        const Column column = column_at(number);
        if (COLUMNS % TILE_N && number >= COLUMNS) continue;
        Channels channels;
        if (!GATHERS_RESULTS && tile.g + first.g < G)
            channels = channels_at(EPILOGUE_ARGUMENTS, site_at(sizes, tile.g + first.g, 0, (int)column.k, 0, 0, 0), RUN_STEP, OUT_LANES);
        UNROLL for (int i = 0; i < 2 * RUN_W; i += RESULT_CHANNELS_LAST ? 1 : TASK_LANES) {
            const Place at = {first.g, column.k - first_k, first.d * PHASES_D + column.d, first.h * PHASES_H + column.h,
                              (first.w + i) * PHASES_W + column.w};
            float run[TASK_LANES];
            EACH(lane, TASK_LANES) {
                const int pixel = RESULT_CHANNELS_LAST ? i : i + lane, filter = RESULT_CHANNELS_LAST ? j + lane : j;
                run[lane] = sums[pixel % RUN_W][filter / 2 * 4 + pixel / RUN_W * 2 + filter % 2];
            }
#if GATHERS_RESULTS
            VECTOR(kept_t, TASK_LANES) kept = KEPT(TASK_LANES, VLOAD(TASK_LANES, run));
            move_kept(results + index_of_result(at), (kept_t *)&kept, TASK_LANES, true);
#else
            Site site;
            if (locate(&site, at, tile, 0, sizes)) store_with(EPILOGUE_ARGUMENTS, channels, site, RUN_STEP, OUT_LANES, VLOAD(OUT_LANES, run));
#endif
        }
    }
}

#if GATHERS_RESULTS

#define SLOW_EXTENT (RESULT_CHANNELS_LAST ? TILE_H * PHASES_H : TILE_K)
#define FAST_EXTENTS (TILE_W * PHASES_W * (RESULT_CHANNELS_LAST ? TILE_G * TILE_K : TILE_H * PHASES_H))

// Neighbouring work-items store neighbouring runs of the result, and each takes every RESULT_DOWN-th row or filter.
INLINE void store_gathered(local kept_t *results, Corner tile, uint first_k, EPILOGUE_PARAMETERS) {
    ROLLED IN_WARPS(i, member_of_team(), FAST_EXTENTS / OUT_LANES * RESULT_DOWN, TEAM_SIZE) {
        uint rest = i * OUT_LANES;
        Place first = {0};
        if (RESULT_CHANNELS_LAST) first.k = small_digit(&rest, TILE_K), first.g = small_digit(&rest, TILE_G);
        first.w = small_digit(&rest, TILE_W * PHASES_W);
        if (!RESULT_CHANNELS_LAST) first.h = small_digit(&rest, TILE_H * PHASES_H);
        ROLLED for (int outer = 0; outer < TILE_D * PHASES_D * (RESULT_CHANNELS_LAST ? 1 : TILE_G); outer++)
            _Pragma("unroll 8") for (int j = 0; j < CEIL_DIV(SLOW_EXTENT, RESULT_DOWN); j++) {
                const int slow = rest + j * RESULT_DOWN;
                const Place at = {first.g + outer / (TILE_D * PHASES_D), RESULT_CHANNELS_LAST ? first.k : slow, outer % (TILE_D * PHASES_D),
                                  RESULT_CHANNELS_LAST ? slow : first.h, first.w};
                Site site;
                VECTOR(kept_t, OUT_LANES) run;
                move_kept(results + index_of_result(SLOW_EXTENT % RESULT_DOWN == 0 || slow < SLOW_EXTENT ? at : first), (kept_t *)&run, OUT_LANES, false);
                if (!locate(&site, at, tile, first_k, sizes) | (SLOW_EXTENT % RESULT_DOWN && slow >= SLOW_EXTENT)) continue;
#if HAS_EPILOGUE
                store_result(EPILOGUE_ARGUMENTS, site, RUN_STEP, OUT_LANES, run);
#else
                STORE_ALIGNED(OUT_TYPE, OUT_LANES, run, out + OUT_OFFSET + site.out);
#endif
            }
    }
}

#endif
