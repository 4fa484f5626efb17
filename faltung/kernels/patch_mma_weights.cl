// The weight gradient on tensor cores, for few channels: rows are the window's elements, and columns the filters.
//
// Tile   A work-group owns all taps of TILE_G groups by TILE_N filters, takes every WALKERS-th tile of pixels, and writes
//        one split. A warp owns all slides of BLOCKS_M pairs of strands by 8 * BLOCKS_N filters. SHARERS warps own the
//        same ones, and take turns at the spots.
// Flow   With two BUFFERS, the next tile comes while this one is multiplied. Where that takes the warps' own time, every
//        other four of them multiply first.
#include "fragments.h"

#define BUFFER_BYTES (IMAGE_BYTES + TILE_D * FEATURES_PLANE_PITCH)
#define OWNERS (GROUP_SIZE / 32 / SHARERS)
#define SHARED_BYTES (SHARERS > 1 ? GROUP_SIZE * BLOCKS_N * 16 : 0)
#define TAKES_TURNS (BUFFERS == 2 && !(IMAGE_COPIED && FEATURES_COPIED))

typedef struct { uint pair, column, g, sharer; } Owner;

INLINE void stage_tile(local uchar *buffer, global const ushort *image, global const ushort *features, Corner tile, int first_k,
                       const Sizes sizes) {
    stage(buffer + IMAGE_BYTES, SHAPE(FEATURES), SOURCE(FEATURES, features, tile, first_k, K <= TILE_N ? K : K - first_k, O, P, Q), tile);
    stage_image(buffer, image, tile, sizes);
}

INLINE void multiply(float sums[BLOCKS_M][SLIDES][4 * BLOCKS_N], uint buffer, const uint strands[BLOCKS_M], Owner own) {
    ROLLED for (uint place = own.sharer; place < SPOTS; place += SHARERS) {
        const Spot spot = spot_at(place);
        const uint pixel = buffer + byte_in_patch(SHAPE(IMAGE), spot.d * STEP_D, spot.h * STEP_H, spot.w * STEP_W, 0);
        const Blocks gradients = {buffer + IMAGE_BYTES + byte_in_patch(SHAPE(FEATURES), spot.d, spot.h, spot.w, own.g * TILE_N + own.column),
                                  FEATURES_CHUNK_PITCH, RUN_W * FEATURES_PIXEL_PITCH};
        Fragments fragments[BLOCKS_M];
        EACH(i, RUN_W * WITH_WGMMA) EACH(m, BLOCKS_M) load_fragments(fragments + m, pixel + strands[m], i);
        BEGIN_PRODUCTS();
        EACH(i, RUN_W) {
            const Columns columns = columns_at(gradients, i * FEATURES_PIXEL_PITCH);
            EACH(m, BLOCKS_M) {
                if (!WITH_WGMMA) load_fragments(fragments + m, pixel + strands[m], i);
                EACH(slide, SLIDES) add_product(sums[m][slide], fragments[m].at[i][slide], columns);
            }
        }
        END_PRODUCTS();
    }
}

// Gives the first sharer the total, in a fixed order.
INLINE void add_shares(float sums[4 * BLOCKS_N], local float4 *shares, Owner own) {
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(n, BLOCKS_N) shares[n * GROUP_SIZE + get_local_id(0)] = vload4(n, sums);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 1; other < SHARERS && !own.sharer; other++)
        EACH(n, BLOCKS_N) vstore4(vload4(n, sums) + shares[n * GROUP_SIZE + other * OWNERS * 32 + get_local_id(0)], n, sums);
}

KERNEL patch_mma_weights(global const ushort *restrict image, global const ushort *restrict features, EPILOGUE_PARAMETERS) {
    local uchar memory[BUFFERS * BUFFER_BYTES > SHARED_BYTES ? BUFFERS * BUFFER_BYTES : SHARED_BYTES] __attribute__((aligned(128)));
    const uint lane = get_local_id(0) % 32, warp = warp_index();
    index_t walker = get_group_id(0);
    const int first_k = digit(&walker, CEIL_DIV(K, TILE_N)) * TILE_N;
    const index_t first_g = digit(&walker, CEIL_DIV(G, TILE_G)) * TILE_G;
    Owner own = {.sharer = warp};
    own.pair = small_digit(&own.sharer, PAIR_WARPS) * BLOCKS_M;
    own.column = small_digit(&own.sharer, TILE_N / 8 / BLOCKS_N) * 8 * BLOCKS_N, own.g = small_digit(&own.sharer, TILE_G);

    uint strands[BLOCKS_M], buffer = 0;
    EACH(m, BLOCKS_M) strands[m] = strand_offset(2 * (own.pair + m) + lane / 8 % 2) +
                                   byte_in_patch(SHAPE(IMAGE), 0, lane % 8 * STEP_H, lane / 16 * RUN_W * STEP_W, own.g * CHUNKS * 8);
    float sums[BLOCKS_M][SLIDES][4 * BLOCKS_N] = {0};
    EACH(m, BLOCKS_M) EACH(slide, SLIDES) PIN(sums[m][slide]);
    ROLLED for (index_t number = walker - WALKERS; number < TILES; number += WALKERS) {
        const uint ready = buffer, multiplies_first = BUFFERS == 1 || (TAKES_TURNS && warp / 4 % 2);
        buffer = (buffer + BUFFER_BYTES) % (BUFFERS * BUFFER_BYTES);
        ROLLED for (uint turn = 0; turn < 2; turn++) {
            if (turn != multiplies_first && number >= 0) multiply(sums, LOCAL_ADDRESS(memory) + ready, strands, own);
            if (BUFFERS == 1 && turn) barrier(CLK_LOCAL_MEM_FENCE);
            if (turn == multiplies_first && number + WALKERS < TILES)
                stage_tile(memory + buffer, image, features, tile_at(first_g, number + WALKERS, sizes), first_k, sizes);
        }
        finish_copies();
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    EACH(m, BLOCKS_M) EACH(slide, SLIDES) {
        PIN(sums[m][slide]);
        if (SHARERS > 1) add_shares(sums[m][slide], (local float4 *)memory, own);
        EACH(i, 4 * BLOCKS_N) {
            const Tap tap = tap_of(2 * (own.pair + m) + i / 2 % 2, slide, lane / 4);
            const int k = first_k + own.column + i / 4 * 8 + lane % 4 * 2 + i % 2, member = k / (K / MERGED), c = tap.c - member * (C / MERGED);
            Site site = site_at(sizes, (first_g + own.g) * MERGED + member, k % (K / MERGED), c, (int)tap.d, (int)tap.h, (int)tap.w);
            site.out += walker * SPLIT_STRIDE;
            if (!own.sharer & (first_g + own.g < G) & (k < K) & tap.exists & within(c, C / MERGED))
                store_one(EPILOGUE_ARGUMENTS, site, sums[m][slide][i]);
        }
    }
}
