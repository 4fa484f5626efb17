// The weight gradient on tensor cores, for few channels: rows are the window's elements, and columns the filters.
//
// Tile   A work-group owns all taps of TILE_G groups by TILE_N filters, and takes every WALKERS-th tile of pixels.
//        A warp owns BLOCKS_M pairs of units by 8 * BLOCKS_N filters. SHARERS warps own the same ones, take turns at
//        the pixels, 8 rows by 2 at a time, and each write a split of their own.
#include "fragments.h"

#define IMAGE_BYTES (IMAGE_DEPTH * IMAGE_PLANE_PITCH)
#define SPOTS (TILE_D * TILE_H / 8 * TILE_W / 2)

KERNEL patch_mma_weights(global const ushort *restrict image, global const ushort *restrict features, EPILOGUE_PARAMETERS) {
    local uchar patches[IMAGE_BYTES + TILE_D * FEATURES_PLANE_PITCH + 16] __attribute__((aligned(128)));
    const uint lane = get_local_id(0) % 32;
    index_t walker = get_group_id(0);
    const int first_k = digit(&walker, CEIL_DIV(K, TILE_N)) * TILE_N;
    const index_t first_g = digit(&walker, CEIL_DIV(G, TILE_G)) * TILE_G;
    uint sharer = get_local_id(0) / 32;
    const uint first_pair = small_digit(&sharer, CEIL_DIV(UNIT_PAIRS, BLOCKS_M)) * BLOCKS_M;
    const uint column = small_digit(&sharer, TILE_N / 8 / BLOCKS_N) * 8 * BLOCKS_N, g = small_digit(&sharer, TILE_G);

    uint units[BLOCKS_M];
    UNROLL for (int m = 0; m < BLOCKS_M; m++)
        units[m] = LOCAL_ADDRESS(patches) + unit_offset(2 * (first_pair + m) + lane / 8 % 2) +
                   byte_in_patch(SHAPE(IMAGE), 0, lane % 8 * STEP_H, lane / 16 * STEP_W, g * IMAGE_PADDED);
    const uint gradients = LOCAL_ADDRESS(patches) + IMAGE_BYTES +
                           byte_in_patch(SHAPE(FEATURES), 0, lane % 8, lane / 8 % 2, g * TILE_N + column + lane / 16 * 8);
    float sums[BLOCKS_M][BLOCKS_N][4] = {0};
    ROLLED for (index_t number = walker; number < TILES; number += WALKERS) {
        const Corner tile = tile_at(first_g, number, sizes);
        Source source = SOURCE(FEATURES, features, tile, K, O, P, Q);
        source.start += first_k * FEATURES_STRIDE_2, source.channels = K <= TILE_N ? K : K - first_k;
        barrier(CLK_LOCAL_MEM_FENCE);
        stage(patches + IMAGE_BYTES, SHAPE(FEATURES), source, tile);
        stage_image(patches, image, tile, sizes);
        finish_staging();
        _Pragma("unroll 2") for (uint spot = sharer; spot < SPOTS; spot += SHARERS) {
            uint d = spot;
            const uint w = small_digit(&d, TILE_W / 2) * 2, h = small_digit(&d, TILE_H / 8) * 8;
            uint4 b[CEIL_DIV(BLOCKS_N, 2)];  // two blocks each
            UNROLL for (int n = 0; n < BLOCKS_N; n += 2) b[n / 2] = load_transposed(gradients + byte_in_patch(SHAPE(FEATURES), d, h, w, 8 * n));
            UNROLL for (int m = 0; m < BLOCKS_M; m++) {
                const uint4 a = load_transposed(units[m] + byte_in_patch(SHAPE(IMAGE), d * STEP_D, h * STEP_H, w * STEP_W, 0));
                UNROLL for (int n = 0; n < BLOCKS_N; n++) mma(sums[m][n], a, n % 2 ? b[n / 2].hi : b[n / 2].lo);
            }
        }
    }

    EACH_BLOCK(m, n) UNROLL for (int i = 0; i < 4; i++) {
        const Tap tap = tap_of(2 * (first_pair + m) + i / 2, lane / 4);
        const int k = first_k + column + 8 * n + lane % 4 * 2 + i % 2, member = k / (K / MERGED), c = tap.c - member * (C / MERGED);
        Site site = site_at(sizes, (first_g + g) * MERGED + member, k % (K / MERGED), c, (int)tap.d, (int)tap.h, (int)tap.w);
        site.out += (walker * SHARERS + sharer) * SPLIT_STRIDE;
        if (first_g + g < G && k < K && tap.exists && within(c, C / MERGED)) store_one(EPILOGUE_ARGUMENTS, site, sums[m][n][i]);
    }
}
