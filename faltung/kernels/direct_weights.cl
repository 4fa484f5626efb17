// The direct weight gradient for few channels in a group, in any layout.
//
// Tile   A work-group owns the taps of TILE_G groups by TILE_K filters by IMAGE_CHANNELS channels, at one tap in
//        depth, over one split: SPLIT_TILES tiles of TILE_H rows by TILE_W pixels. An item owns one filter row of
//        ITEM_K filters. SHARERS items have the same one, and take turns at the pixels.
// Flow   Each tile's patch of the image and of dy goes to local memory. At the end, the sharers' sums are added there,
//        in a fixed order.
#include "patch.h"

#define ITEMS_K (TILE_K / ITEM_K)
#define UNITS (R * IMAGE_CHANNELS * ITEMS_K)
#define ITEMS (UNITS * SHARERS * TILE_G)
#define IMAGE_SIZE (TILE_G * IMAGE_CHANNELS * IMAGE_PLANE_PITCH)
#define STAGED (IMAGE_SIZE + TILE_G * TILE_K * FEATURES_PLANE_PITCH)
#define SHARED (SHARERS > 1 ? ITEMS * S : 0)

// A CPU keeps a sum for each lane until the end.
#if IS_CPU
typedef pixels_t partial_t;
INLINE partial_t add_products(pixels_t a, pixels_t b, partial_t sum) { return MULTIPLY_ADD(a, b, sum); }
INLINE sum_t total_of(partial_t partial) {
    sum_t lanes[ITEM_W], total = 0;
    VSTORE(ITEM_W, partial, lanes);
    for (int i = 0; i < ITEM_W; i++) total += lanes[i];
    return total;
}
#else
typedef sum_t partial_t;
INLINE partial_t add_products(pixels_t a, pixels_t b, partial_t sum) {
    sum_t left[ITEM_W], right[ITEM_W];
    VSTORE(ITEM_W, a, left), VSTORE(ITEM_W, b, right);
    UNROLL for (int i = 0; i < ITEM_W; i++) sum = MULTIPLY_ADD(left[i], right[i], sum);
    return sum;
}
#define total_of(partial) (partial)
#endif

typedef struct { uint r, c, k, sharer, g; } Item;

INLINE Item item_at(uint number) {
    Item item;
    item.r = small_digit(&number, R), item.c = small_digit(&number, IMAGE_CHANNELS);
    item.k = small_digit(&number, ITEMS_K) * ITEM_K, item.sharer = small_digit(&number, SHARERS), item.g = number;
    return item;
}

#define EACH_SUM(k, s) UNROLL for (int k = 0; k < ITEM_K; k++) UNROLL for (int s = 0; s < S; s++)

INLINE void accumulate(partial_t totals[ITEM_K][S], Item item, local const sum_t *patch, local const sum_t *gradients) {
    patch += (item.g * IMAGE_CHANNELS + item.c) * IMAGE_PLANE_PITCH + item.r * DILATION_H * IMAGE_ROW_PITCH;
    gradients += (item.g * TILE_K + item.k) * FEATURES_PLANE_PITCH;
    partial_t sums[ITEM_K][S];
    EACH_SUM(k, s) sums[k][s] = totals[k][s];
    ROLLED for (uint spot = item.sharer; spot < TILE_H * TILE_W / ITEM_W; spot += SHARERS) {
        const uint h = spot % TILE_H, w = spot / TILE_H * ITEM_W;
        HOLD_ROW(row, patch + h * STEP_H * IMAGE_ROW_PITCH + w);
        UNROLL for (int k = 0; k < ITEM_K; k++) {
            HOLD(gradient, gradients + k * FEATURES_PLANE_PITCH + h * FEATURES_ROW_PITCH + w, ITEM_W);
            UNROLL for (int s = 0; s < S; s++) sums[k][s] = add_products(UNDER_TAP(row, s), VLOAD(ITEM_W, gradient), sums[k][s]);
        }
    }
    EACH_SUM(k, s) totals[k][s] = sums[k][s];
}

typedef struct { index_t g, k, c, t, split; } Block;

INLINE void store_tap(Block block, Item item, int k, int s, sum_t sum, EPILOGUE_PARAMETERS) {
    const index_t g = block.g + item.g, filter = block.k + item.k + k, c = block.c + item.c;
    Site site = site_at(sizes, g, filter, c, block.t, item.r, s);
    site.out += block.split * SPLIT_STRIDE;
    if (g < G && filter < K && c < C) store_one(EPILOGUE_ARGUMENTS, site, sum);
}

KERNEL direct_weights(global const operand_t *restrict image, global const operand_t *restrict features, EPILOGUE_PARAMETERS) {
    local sum_t memory[STAGED > SHARED ? STAGED : SHARED] __attribute__((aligned(128)));
    index_t rest = get_group_id(0);
    Block block;
    block.t = digit(&rest, T), block.c = digit(&rest, CEIL_DIV(C, IMAGE_CHANNELS)) * IMAGE_CHANNELS;
    block.k = digit(&rest, CEIL_DIV(K, TILE_K)) * TILE_K, block.g = digit(&rest, CEIL_DIV(G, TILE_G)) * TILE_G;
    block.split = rest;

    partial_t totals[TURNS][ITEM_K][S];
    for (int turn = 0; turn < TURNS; turn++) EACH_SUM(k, s) totals[turn][k][s] = 0;
    ROLLED for (index_t tile = 0; tile < SPLIT_TILES; tile++) {
        index_t n = block.split * SPLIT_TILES + tile;
        const int q = digit(&n, CEIL_DIV(Q, TILE_W)) * TILE_W, p = digit(&n, CEIL_DIV(P, TILE_H)) * TILE_H, o = digit(&n, O);
        const Corner in_image = {block.g, n, block.c, o * STEP_D - PAD_D + block.t * DILATION_D, p * STEP_H + CORNER_H, q * STEP_W + CORNER_W};
        const Corner in_features = {block.g, n, block.k, o, p, q};
        const bool has_terms = n < N && within(in_image.d, D);
        SYNCHRONISE();
        if (has_terms) {
            stage(memory, SHAPE(IMAGE), SOURCE(IMAGE, image, in_image, C, H, W), in_image);
            stage(memory + IMAGE_SIZE, SHAPE(FEATURES), SOURCE(FEATURES, features, in_features, K, P, Q), in_features);
        }
        SYNCHRONISE();
        if (has_terms) EACH_TURN(turn, number) accumulate(totals[turn], item_at(number), memory, memory + IMAGE_SIZE);
    }

#if SHARERS == 1
    EACH_TURN(turn, number)
        STORE_LOOP for (int i = 0; i < ITEM_K * S; i++)
            store_tap(block, item_at(number), i / S, i % S, total_of(totals[turn][i / S][i % S]), EPILOGUE_ARGUMENTS);
#else
    UNROLL for (int k = 0; k < ITEM_K; k++) {
        SYNCHRONISE();
        EACH_TURN(turn, number) UNROLL for (int s = 0; s < S; s++) memory[number * S + s] = totals[turn][k][s];
        SYNCHRONISE();
        for (uint i = get_local_id(0); i < TILE_G * UNITS * S; i += GROUP_SIZE) {
            const uint first = i / (UNITS * S) * SHARERS * UNITS * S + i % (UNITS * S);
            sum_t sum = 0;
            for (int sharer = 0; sharer < SHARERS; sharer++) sum += memory[first + sharer * UNITS * S];
            store_tap(block, item_at(first / S), k, i % S, sum, EPILOGUE_ARGUMENTS);
        }
    }
#endif
}
