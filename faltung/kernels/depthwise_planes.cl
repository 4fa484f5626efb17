// Depthwise convolution of small images with the channels first, on a GPU. Their rows are too short for vectors, but the
// planes of TILE_G channels are one run of memory, which moves to and from local memory in chunks of 16 bytes.
//
// Tile   A work-group owns TILE_G channels, and takes every WALKERS-th image. A work-item owns one column of one plane of
//        the features, whose rows are unrolled.
// Flow   The next image's chunks are on their way while this one is multiplied.
//
// Invariants
//   - A tap that falls outside a row reads the nearest column, and its weight or its sum counts as 0.
#include "windows.h"

#define FEATURES_H (RESULT_IS_WEIGHTS ? P : RESULT_H)
#define FEATURES_W (RESULT_IS_WEIGHTS ? Q : RESULT_W)
#define IMAGE_BYTES (H * W * (int)sizeof(operand_t))  // of a plane
#define FEATURES_BYTES (FEATURES_H * FEATURES_W * (RESULT_IS_WEIGHTS ? (int)sizeof(operand_t) : (int)sizeof(results_t)))
#define TAPS_W CEIL_DIV(S, SKIP_W)  // the most that reach one phase
#define TURNS(bytes) CEIL_DIV(TILE_G * (bytes) / 16, GROUP_SIZE)
#define EACH_CHUNK(turn, i, bytes) \
    UNROLL for (int turn = 0, i = get_local_id(0); turn < TURNS(bytes); turn++, i += GROUP_SIZE) if (i < own.planes * (bytes) / 16)
#define FETCH(chunks, name, tensor, n) \
    if (n < N) EACH_CHUNK(turn, i, name##_BYTES) chunks[turn] = ((global const uint4 *)(tensor + POSITION(name, own.first_g, n, 0, 0, 0, 0)))[i]
#define STASH(staged, name, chunks) EACH_CHUNK(turn, i, name##_BYTES) ((local uint4 *)staged)[i] = chunks[turn]

typedef struct { index_t first_g, walker; int planes, plane, w, columns[TAPS_W]; bool is_busy, is_met[TAPS_W]; Window wide; } Own;

INLINE Own own_column(const Sizes sizes) {
    Own own;
    own.walker = get_group_id(0);
    own.first_g = digit(&own.walker, CEIL_DIV(G, TILE_G)) * TILE_G, own.planes = min(G - own.first_g, (index_t)TILE_G);
    own.plane = min((int)(get_local_id(0) / FEATURES_W), own.planes - 1), own.w = get_local_id(0) % FEATURES_W;
    own.is_busy = get_local_id(0) < own.planes * FEATURES_W;
    own.wide = WINDOW(W, S, own.w % PHASES_W);
    EACH(s, TAPS_W) {
        const int column = own.w / PHASES_W * STEP_W + own.wide.shift + s * TAP_STEP(W);
        own.is_met[s] = s < own.wide.taps && within(column, W);
        own.columns[s] = own.plane * H * W + min(max(column, 0), (int)W - 1);
    }
    return own;
}

// Adds the rows of the image that row h of the features is the first to meet.
INLINE void hold_rows(sum_t held[H][TAPS_W], local const operand_t *staged, Own own, int h) {
    EACH(j, SPAN_H) {
        const int row = h / PHASES_H * STEP_H + CORNER_H + j;
        if (within(row, H) && (!h || (h % PHASES_H == 0 && j >= SPAN_H - STEP_H)))
            EACH(s, TAPS_W) held[row][s] = READ(OPERAND_TYPE, sum_t, 1, staged + own.columns[s] + row * W);
    }
}

#define ROW_UNDER(h, r) ((h) / PHASES_H * STEP_H + CORNER_H + REACH_OF(H, r))
#define EACH_TAP(h, r, s) EACH(r, R) if (PHASE_OF(H, r) == (h) % PHASES_H && within(ROW_UNDER(h, r), H)) EACH(s, TAPS_W)

#if !RESULT_IS_WEIGHTS
KERNEL depthwise_planes(global const operand_t *restrict image, global const operand_t *restrict weights, EPILOGUE_PARAMETERS) {
    local operand_t staged[TILE_G * H * W] __attribute__((aligned(16)));
    local results_t results[TILE_G][FEATURES_H][FEATURES_W] __attribute__((aligned(16)));
    const Own own = own_column(sizes);
    const index_t g = own.first_g + own.plane;
    uint4 chunks[TURNS(IMAGE_BYTES)];
    FETCH(chunks, IMAGE, image, own.walker);
    sum_t taps[R][TAPS_W];
    EACH(r, R) EACH(s, TAPS_W)
        taps[r][s] = own.is_met[s] ? READ(OPERAND_TYPE, sum_t, 1, weights + POSITION(WEIGHTS, g, 0, 0, 0, r, own.wide.first_tap + s * SKIP_W)) : 0;
    const Channels channels = channels_at(EPILOGUE_ARGUMENTS, site_at(sizes, g, 0, 0, 0, 0, 0), ORIGIN, 1);

    ROLLED for (index_t n = own.walker; n < N; n += WALKERS) {
        STASH(staged, IMAGE, chunks);
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(chunks, IMAGE, image, n + WALKERS);
        sum_t held[H][TAPS_W];
        if (own.is_busy) EACH(h, FEATURES_H) {
            hold_rows(held, staged, own, h);
            sum_t sum = 0;
            EACH_TAP(h, r, s) sum = MULTIPLY_ADD(held[ROW_UNDER(h, r)][s], taps[r][s], sum);
            results[own.plane][h][own.w] = results_of(EPILOGUE_ARGUMENTS, channels, site_at(sizes, g, n, 0, 0, h, own.w), ORIGIN, 1, sum);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_CHUNK(turn, i, FEATURES_BYTES) ((global uint4 *)(out + POSITION(OUT, own.first_g, n, 0, 0, 0, 0)))[i] = ((local uint4 *)results)[i];
    }
}

#else
// Each work-group writes one split, for which the sums of a plane's columns are added in a fixed order.
KERNEL depthwise_planes(global const operand_t *restrict image, global const operand_t *restrict features, EPILOGUE_PARAMETERS) {
    local operand_t staged[TILE_G * H * W] __attribute__((aligned(16))), gradients[TILE_G][P][Q] __attribute__((aligned(16)));
    local sum_t shares[S][GROUP_SIZE];
    const Own own = own_column(sizes);
    uint4 of_image[TURNS(IMAGE_BYTES)], of_features[TURNS(FEATURES_BYTES)];
    FETCH(of_image, IMAGE, image, own.walker);
    FETCH(of_features, FEATURES, features, own.walker);
    sum_t sums[R][S] = {0};
    ROLLED for (index_t n = own.walker; n < N; n += WALKERS) {
        STASH(staged, IMAGE, of_image);
        STASH(gradients, FEATURES, of_features);
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(of_image, IMAGE, image, n + WALKERS);
        FETCH(of_features, FEATURES, features, n + WALKERS);
        sum_t held[H][S];
        EACH(h, P) {
            hold_rows(held, staged, own, h);
            const sum_t gradient = READ(OPERAND_TYPE, sum_t, 1, &gradients[own.plane][h][own.w]);
            EACH_TAP(h, r, s) sums[r][s] = MULTIPLY_ADD(held[ROW_UNDER(h, r)][s], gradient, sums[r][s]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    EACH(r, R) {
        EACH(s, S) shares[s][get_local_id(0)] = own.is_met[s] ? sums[r][s] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        ROLLED for (int i = get_local_id(0); i < S * own.planes; i += GROUP_SIZE) {
            sum_t total = 0;
            for (int w = 0; w < Q; w++) total += shares[i % S][i / S * Q + w];
            Site site = site_at(sizes, own.first_g + i / S, 0, 0, 0, r, i % S);
            site.out += own.walker * SPLIT_STRIDE;
            store_one(EPILOGUE_ARGUMENTS, site, total);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
#endif
