// Direct convolution for few channels in a group, forward or data gradient, in any layout.
//
// Tile   A work-group owns TILE_G groups by TILE_K filters by TILE_H rows by TILE_W pixels, at one depth. An item
//        owns ITEM_K filters by ITEM_W pixels of one row, in every phase of the width.
// Flow   For each tap in depth and each IMAGE_CHANNELS channels, a patch of the image with its halo and the weights
//        go to local memory. Each row that an item holds then serves all taps of a filter row.
#include "patch.h"

#define ITEMS_K (TILE_K / ITEM_K)
#define ITEMS (TILE_G * ITEMS_K * TILE_H * TILE_W / ITEM_W)
#define TAPS_PITCH (CEIL_DIV(S * ITEM_K, 4) * 4)
#define FILTER_PITCH ((IMAGE_CHANNELS * R * TAPS_PITCH / 4 | 1) * 4)  // odd in vectors, which spreads the banks
#define SUMS (ITEM_K * PHASES_W)

// PoCL 3.1 miscompiles a loop with barriers if a branch can skip them, or if it does not end in one. So there a
// work-group idles through the rounds that have no terms.
#if defined POCL_DEVICE_ADDRESS_BITS && GROUP_SIZE > 1
#define IDLES 1
#else
#define IDLES 0
#endif

typedef struct { uint g, k, h, w; } Item;

// Neighbours follow the result's fastest axis. Pairs of rows come first, since they lie in different banks.
INLINE Item item_at(uint number) {
    Item item;
    if (RESULT_CHANNELS_LAST) item.k = small_digit(&number, ITEMS_K), item.g = small_digit(&number, TILE_G);
    item.h = small_digit(&number, 2 - TILE_H % 2);
    item.w = small_digit(&number, TILE_W / ITEM_W) * ITEM_W;
    item.h += small_digit(&number, TILE_H / (2 - TILE_H % 2)) * (2 - TILE_H % 2);
    if (!RESULT_CHANNELS_LAST) item.k = small_digit(&number, ITEMS_K), item.g = number;
    return item;
}

INLINE void stage_weights(local sum_t *filters, global const operand_t *weights, Corner at, index_t first_k, int t, const Sizes sizes) {
    _Pragma("unroll 2") for (uint i = get_local_id(0); i < TILE_G * TILE_K * IMAGE_CHANNELS * R; i += GROUP_SIZE) {
        uint g = i;
        const uint r = small_digit(&g, R), c = small_digit(&g, IMAGE_CHANNELS), k = small_digit(&g, TILE_K);
        const index_t row = POSITION(WEIGHTS, min(at.g + (index_t)g, G - 1), min(first_k + (index_t)k, (index_t)K - 1),
                                     min(at.c + (index_t)c, (index_t)C - 1), t, (index_t)r, 0);
        local sum_t *to = filters + (g * ITEMS_K + k / ITEM_K) * FILTER_PITCH + (c * R + r) * TAPS_PITCH + k % ITEM_K;
        UNROLL for (int s = 0; s < S; s++) to[s * ITEM_K] = READ(OPERAND_TYPE, sum_t, 1, weights + row + s * WEIGHTS_STRIDE_5);
    }
}

// With few sums, a CPU would wait for each addition, so it keeps CHAINS of each.
INLINE void accumulate(pixels_t totals[SUMS], Item item, local const sum_t *patch, local const sum_t *filters, int channels) {
    const Window high = WINDOW(H, R, item.h % PHASES_H);
    const int first_row = item.h / PHASES_H * STEP_H + high.shift - CORNER_H;
    patch += item.g * IMAGE_CHANNELS * IMAGE_PLANE_PITCH + first_row * IMAGE_ROW_PITCH + item.w;
    filters += (item.g * ITEMS_K + item.k) * FILTER_PITCH + high.first_tap * TAPS_PITCH;
    pixels_t sums[CHAINS][SUMS];
    UNROLL for (int i = 0; i < CHAINS * SUMS; i++) sums[i / SUMS][i % SUMS] = i < SUMS ? totals[i] : 0;
    ROLLED for (int c = 0; c < channels; c++)
        ROW_LOOP for (int r = 0; r < high.taps; r++) {
            HOLD_ROW(row, patch + c * IMAGE_PLANE_PITCH + r * TAP_STEP(H) * IMAGE_ROW_PITCH);
            HOLD(taps, filters + (c * R + r * SKIP_H) * TAPS_PITCH, S * ITEM_K);
            UNROLL for (int s = 0; s < S; s++)
                UNROLL for (int k = 0; k < ITEM_K; k++) {
                    pixels_t *sum = &sums[s / PHASES_W % CHAINS][k * PHASES_W + PHASE_OF(W, s)];
                    *sum = MULTIPLY_ADD(UNDER_TAP(row, s), (pixels_t)taps[s * ITEM_K + k], *sum);
                }
        }
    UNROLL for (int i = 0; i < CHAINS * SUMS; i++) totals[i % SUMS] = i < SUMS ? sums[0][i] : totals[i % SUMS] + sums[i / SUMS][i % SUMS];
}

// Runs of OUT_LANES go along the filters or along the row.
INLINE void store_item(const pixels_t totals[SUMS], Site site, index_t filters, int columns, EPILOGUE_PARAMETERS) {
    sum_t values[ITEM_K * ITEM_W * PHASES_W];
    UNROLL for (int i = 0; i < SUMS; i++) {
        sum_t lanes[ITEM_W];
        VSTORE(ITEM_W, totals[i], lanes);
        UNROLL for (int j = 0; j < ITEM_W; j++) {
            const int k = i / PHASES_W, column = j * PHASES_W + i % PHASES_W;
            values[RESULT_CHANNELS_LAST ? column * ITEM_K + k : k * ITEM_W * PHASES_W + column] = lanes[j];
        }
    }
    const Site step = site_at(sizes, 0, 0, RESULT_CHANNELS_LAST, 0, 0, !RESULT_CHANNELS_LAST);
    STORE_LOOP for (int i = 0; i < SUMS * ITEM_W; i += OUT_LANES) {
        const int k = RESULT_CHANNELS_LAST ? i % ITEM_K : i / (ITEM_W * PHASES_W);
        const int column = RESULT_CHANNELS_LAST ? i / ITEM_K : i % (ITEM_W * PHASES_W);
        if (k < filters && column < columns)
            store_result(EPILOGUE_ARGUMENTS, site_add(site, site_at(sizes, 0, 0, k, 0, 0, column)), step,
                         RESULT_CHANNELS_LAST ? filters - k : columns - column, VLOAD(OUT_LANES, values + i));
    }
}

KERNEL direct(global const operand_t *restrict image, global const operand_t *restrict weights, EPILOGUE_PARAMETERS) {
    local sum_t patch[TILE_G * IMAGE_CHANNELS * IMAGE_PLANE_PITCH] __attribute__((aligned(128)));
    local sum_t filters[TILE_G * ITEMS_K * FILTER_PITCH] __attribute__((aligned(32)));
    index_t rest = get_group_id(0);
    Corner at;
    const index_t first_k = digit(&rest, CEIL_DIV(K, TILE_K)) * TILE_K;
    if (IMAGE_CHANNELS_LAST) at.g = digit(&rest, CEIL_DIV(G, TILE_G)) * TILE_G;
    const int first_q = digit(&rest, CEIL_DIV(Q, TILE_W)) * TILE_W, first_h = digit(&rest, CEIL_DIV(RESULT_H, TILE_H)) * TILE_H;
    const int d = digit(&rest, RESULT_D);
    if (!IMAGE_CHANNELS_LAST) at.g = digit(&rest, CEIL_DIV(G, TILE_G)) * TILE_G;
    at.n = rest, at.h = first_h / PHASES_H * STEP_H + CORNER_H, at.w = first_q * STEP_W + CORNER_W;

    pixels_t totals[TURNS][SUMS];
    for (int turn = 0; turn < TURNS; turn++) UNROLL for (int i = 0; i < SUMS; i++) totals[turn][i] = 0;
    const Window deep = WINDOW(D, T, d % PHASES_D);
    ROLLED for (int t = 0; t < (IDLES ? T : deep.taps); t++) {
        at.d = d / PHASES_D * STEP_D + deep.shift + t * TAP_STEP(D);
        const bool works = !IDLES || (t < deep.taps && within(at.d, D));
        ROLLED for (at.c = 0; at.c < (IDLES || within(at.d, D) ? C : 0); at.c += IMAGE_CHANNELS) {
            SYNCHRONISE();
            if (works) stage(patch, SHAPE(IMAGE), SOURCE(IMAGE, image, at, C, H, W), at);
            if (works) stage_weights(filters, weights, at, first_k, deep.first_tap + t * SKIP_D, sizes);
            SYNCHRONISE();
            if (works) EACH_TURN(turn, number) accumulate(totals[turn], item_at(number), patch, filters, min(C - at.c, (index_t)IMAGE_CHANNELS));
            if (IDLES) SYNCHRONISE();
        }
    }
    EACH_TURN(turn, number) {
        const Item item = item_at(number);
        const index_t g = at.g + item.g, k = first_k + item.k * ITEM_K;
        const int h = first_h + item.h, w = (first_q + item.w) * PHASES_W;
        if (g < G && h < RESULT_H) store_item(totals[turn], site_at(sizes, g, at.n, k, d, h, w), K - k, RESULT_W - w, EPILOGUE_ARGUMENTS);
    }
}
