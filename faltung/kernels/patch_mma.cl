// Forward pass and data gradient on tensor cores, for few channels: each element of the image is loaded once a tile.
//
// Tile   A work-group keeps the weights of TILE_G groups by TILE_N columns in local memory, and takes every WALKERS-th
//        tile of pixels. Its warps take turns at tasks: 8 rows by 2 * BLOCKS_M pixels by 8 * BLOCKS_N columns.
// Columns  are (phase, filter). All phases share one window, and a tap that does not reach a phase has weight 0.
//        They are dealt to the blocks so that a lane holds RUN neighbours, as it holds neighbouring pixels of one row.
// Stores Where a lane's runs would fill only parts of sectors, the tile's results are gathered in local memory first.
#include "fragments.h"

#define COLUMNS (K * PHASES_D * PHASES_H * PHASES_W)
#define TILE_BLOCKS (TILE_N / 8)
#define RUN_BLOCKS (BLOCKS_N < 4 ? BLOCKS_N : 4)
#define RUN (2 * RUN_BLOCKS)
#define TASK_W (2 * BLOCKS_M)
#define TASKS (TILE_G * TILE_BLOCKS / BLOCKS_N * TILE_D * TILE_H / 8 * TILE_W / TASK_W)

typedef struct { uint k, w, h, d; } Column;

INLINE Column column_at(uint number) {
    const uint k = small_digit(&number, K), w = small_digit(&number, PHASES_W), h = small_digit(&number, PHASES_H);
    return (Column){k, w, h, number};
}

// The filter's tap that joins a tap of the window to a phase, or -1.
INLINE int filter_tap(int tap, int phase, int phases, int corner, int gap, int pad, int dilation, int taps) {
    const int reach = phase + pad - (corner + tap * gap) * phases;
    return !BACKWARD ? tap : reach >= 0 && reach % dilation == 0 && reach / dilation < taps ? reach / dilation : -1;
}
#define FILTER_TAP(axis, tap, phase, taps) \
    filter_tap(tap, phase, PHASES_##axis, CORNER_##axis, GAP_##axis, PAD_##axis, DILATION_##axis, taps)

INLINE uint weight_at(global const ushort *weights, index_t g, uint number, Tap tap, const Sizes sizes) {
    const Column column = column_at(number);
    const int t = FILTER_TAP(D, tap.d, column.d, T), r = FILTER_TAP(H, tap.h, column.h, R), s = FILTER_TAP(W, tap.w, column.w, S);
    const int member = column.k / (K / MERGED), k = column.k % (K / MERGED), c = tap.c - member * (C / MERGED);
    const bool exists = g < G && number < COLUMNS && tap.exists && t >= 0 && r >= 0 && s >= 0 && within(c, C / MERGED);
    const uint weight = weights[exists ? POSITION(WEIGHTS, g * MERGED + member, k, c, t, r, s) : WEIGHTS_OFFSET];
    return exists ? weight : 0;
}

// In the order in which lanes read them: [group][pair of units][block][lane].
INLINE void stage_weights(local uint2 *filters, global const ushort *weights, index_t first_g, uint first_column, const Sizes sizes) {
    _Pragma("unroll 2") for (uint i = get_local_id(0); i < TILE_G * UNIT_PAIRS * TILE_BLOCKS * 32; i += GROUP_SIZE) {
        uint g = i;
        const uint lane = small_digit(&g, 32), block = small_digit(&g, TILE_BLOCKS), pair = small_digit(&g, UNIT_PAIRS);
        const uint column = first_column + block / RUN_BLOCKS * 4 * RUN + lane / 8 * RUN + block % RUN_BLOCKS * 2 + lane / 4 % 2;
        uint halves[4];
        UNROLL for (int j = 0; j < 4; j++)
            halves[j] = weight_at(weights, first_g + g, column, tap_of(2 * pair + j / 2, lane % 4 * 2 + j % 2), sizes);
        filters[i] = (uint2)(halves[0] | halves[1] << 16, halves[2] | halves[3] << 16);
    }
}

// An element of the tile's share of the result.
typedef struct { uint g, k, d, h, w; } Place;

#if GATHERS_RESULTS

#define TILE_K (TILE_N < K ? TILE_N : K)
#define RESULT_ROWS (TILE_D * PHASES_D * TILE_H * PHASES_H)
#define RESULTS (RESULT_CHANNELS_LAST ? RESULT_ROWS * RESULT_ROW_PITCH : TILE_G * TILE_K * RESULT_PLANE_PITCH)

// Without an epilogue, sums are rounded on their way into local memory.
#if HAS_EPILOGUE
#define kept_t float
#define KEPT(n, sums) (sums)
#else
#define kept_t ushort
#define KEPT(n, sums) NARROW(OUT_TYPE, n, sums)
#endif

INLINE uint index_of_result(Place at) {
    const uint row = (at.d * TILE_H * PHASES_H + at.h) * RESULT_ROW_PITCH, channel = at.g * TILE_K + at.k;
    return row + (RESULT_CHANNELS_LAST ? at.w * TILE_G * TILE_K + channel : channel * RESULT_PLANE_PITCH + at.w);
}

#else
#define RESULTS 1
#define kept_t ushort
#endif

INLINE bool locate(Site *site, Place at, Corner tile, uint first_k, const Sizes sizes) {
    const int g = tile.g + at.g, k = first_k + at.k;
    const int d = tile.d * PHASES_D + at.d, h = tile.h * PHASES_H + at.h, w = tile.w * PHASES_W + at.w;
    *site = site_at(sizes, g, tile.n, k, d, h, w);
    return g < G && k < K && d < RESULT_D && h < RESULT_H && w < RESULT_W;
}
#define RUN_STEP site_at(sizes, 0, 0, RESULT_CHANNELS_LAST, 0, 0, !RESULT_CHANNELS_LAST)

// Hands on a lane's sums, in runs of TASK_LANES along the filters or along the row. `first` has its first pixel.
INLINE void finish_task(float sums[BLOCKS_M][BLOCKS_N][4], local kept_t *results, Place first, Corner tile, uint first_k,
                        uint first_column, EPILOGUE_PARAMETERS) {
    UNROLL for (int j = 0; j < 2 * BLOCKS_N; j += RESULT_CHANNELS_LAST ? TASK_LANES : 1) {
        const uint number = first_column + j / RUN * 4 * RUN + j % RUN;
        const Column column = column_at(number);
        UNROLL for (int i = 0; i < TASK_W; i += RESULT_CHANNELS_LAST ? 1 : TASK_LANES) {
            const Place at = {first.g, column.k - first_k, first.d * PHASES_D + column.d, first.h * PHASES_H + column.h,
                              (first.w + i) * PHASES_W + column.w};
            float run[TASK_LANES];
            UNROLL for (int lane = 0; lane < TASK_LANES; lane++) {
                const int pixel = RESULT_CHANNELS_LAST ? i : i + lane, filter = RESULT_CHANNELS_LAST ? j + lane : j;
                run[lane] = sums[pixel / 2][filter / 2][pixel % 2 * 2 + filter % 2];
            }
#if GATHERS_RESULTS
            if (number < COLUMNS) ALIGNED(local, kept_t, TASK_LANES, results + index_of_result(at)) = KEPT(TASK_LANES, VLOAD(TASK_LANES, run));
#else
            Site site;
            if (locate(&site, at, tile, first_k, sizes) && number < COLUMNS)
                store_result(EPILOGUE_ARGUMENTS, site, RUN_STEP, OUT_LANES, VLOAD(OUT_LANES, run));
#endif
        }
    }
}

#if GATHERS_RESULTS

// Neighbouring work-items store neighbouring runs of the result.
INLINE void store_gathered(local const kept_t *results, Corner tile, uint first_k, EPILOGUE_PARAMETERS) {
    _Pragma("unroll 2") for (uint i = get_local_id(0); i < TILE_G * TILE_K * RESULT_ROWS * TILE_W * PHASES_W / OUT_LANES; i += GROUP_SIZE) {
        uint rest = i * OUT_LANES;
        Place at;
        if (RESULT_CHANNELS_LAST) at.k = small_digit(&rest, TILE_K), at.g = small_digit(&rest, TILE_G);
        at.w = small_digit(&rest, TILE_W * PHASES_W), at.h = small_digit(&rest, TILE_H * PHASES_H), at.d = small_digit(&rest, TILE_D * PHASES_D);
        if (!RESULT_CHANNELS_LAST) at.k = small_digit(&rest, TILE_K), at.g = rest;
        const VECTOR(kept_t, OUT_LANES) run = ALIGNED(local const, kept_t, OUT_LANES, results + index_of_result(at));
        Site site;
        if (!locate(&site, at, tile, first_k, sizes)) continue;
#if HAS_EPILOGUE
        store_result(EPILOGUE_ARGUMENTS, site, RUN_STEP, OUT_LANES, run);
#else
        STORE_ALIGNED(OUT_TYPE, OUT_LANES, run, out + OUT_OFFSET + site.out);
#endif
    }
}

#endif

KERNEL patch_mma(global const ushort *restrict image, global const ushort *restrict weights, EPILOGUE_PARAMETERS) {
    local uchar patch[IMAGE_DEPTH * IMAGE_PLANE_PITCH] __attribute__((aligned(128)));
    local uint2 filters[TILE_G * UNIT_PAIRS * TILE_BLOCKS * 32];
    local kept_t results[RESULTS] __attribute__((aligned(32)));
    local uint offsets[2 * UNIT_PAIRS];
    const uint lane = get_local_id(0) % 32;
    index_t walker = get_group_id(0);
    const uint first_column = digit(&walker, CEIL_DIV(COLUMNS, TILE_N)) * TILE_N, first_k = GATHERS_RESULTS ? first_column : 0;
    const index_t first_g = digit(&walker, CEIL_DIV(G, TILE_G)) * TILE_G;

    stage_image(patch, image, tile_at(first_g, walker, sizes), sizes);
    stage_weights(filters, weights, first_g, first_column, sizes);
    for (uint unit = get_local_id(0); unit < 2 * UNIT_PAIRS; unit += GROUP_SIZE) offsets[unit] = unit_offset(unit);
    ROLLED for (index_t number = walker; number < TILES; number += WALKERS) {
        const Corner tile = tile_at(first_g, number, sizes);
        finish_staging();
        ROLLED for (uint task = get_local_id(0) / 32; task < TASKS; task += GROUP_SIZE / 32) {
            uint d = task;
            const uint block = small_digit(&d, TILE_BLOCKS / BLOCKS_N) * BLOCKS_N, g = small_digit(&d, TILE_G);
            const uint w = small_digit(&d, TILE_W / TASK_W) * TASK_W, h = small_digit(&d, TILE_H / 8) * 8;
            const uint pixel = LOCAL_ADDRESS(patch) + byte_in_patch(SHAPE(IMAGE), d * STEP_D, (h + lane % 8) * STEP_H,
                                                                    (w + lane / 8 % 2) * STEP_W, g * IMAGE_PADDED);
            local const uint2 *filter = filters + (g * UNIT_PAIRS * TILE_BLOCKS + block) * 32 + lane;
            float sums[BLOCKS_M][BLOCKS_N][4] = {0};
            _Pragma("unroll 3") for (int pair = 0; pair < UNIT_PAIRS; pair++) {
                const uint address = pixel + offsets[2 * pair + lane / 16];
                uint4 a[BLOCKS_M];
                UNROLL for (int m = 0; m < BLOCKS_M; m++) a[m] = load_matrices(address + 2 * m * STEP_W * IMAGE_PIXEL_PITCH);
                EACH_BLOCK(m, n) mma(sums[m][n], a[m], filter[(pair * TILE_BLOCKS + n) * 32]);
            }
            const Place first = {g, 0, d, h + lane / 4, w};
            finish_task(sums, results, first, tile, first_k, first_column + 8 * block + lane % 4 * RUN, EPILOGUE_ARGUMENTS);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (number + WALKERS < TILES) stage_image(patch, image, tile_at(first_g, number + WALKERS, sizes), sizes);
#if GATHERS_RESULTS
        store_gathered(results, tile, first_k, EPILOGUE_ARGUMENTS);
#endif
    }
}
