// The weight gradient on tensor cores, for few channels: rows are the window's elements, and columns the filters.
//
// Tile   A work-group owns all taps of TILE_G groups by TILE_N filters, takes every WALKERS-th tile of pixels, and writes
//        one split. A warp owns all slides of BLOCKS_M pairs of strands by 8 * BLOCKS_N filters. SHARERS warps own the
//        same ones, and take turns at the spots.
// Flow   With two BUFFERS, the next tile comes while this one is multiplied.
#include "fragments.h"

#define STAGED_BYTES (IMAGE_BYTES + FEATURES_BYTES)
#define OWNERS (GROUP_SIZE / 32 / SHARERS)
#define SHARED_BYTES (SHARERS > 1 ? GROUP_SIZE * BLOCKS_N * 16 : 0)

typedef struct { uint pair, column, g, sharer; } Owner;

INLINE void start_tile(local uchar *memory, uint turn, global const ushort *image, global const ushort *features, Corner tile,
                       int first_k, const Sizes sizes) {
    const Source source = SOURCE(FEATURES, features, tile, first_k, K <= TILE_N ? K : K - first_k, O, P, Q);
    start_staging(memory, turn, SHAPE(FEATURES), source, tile);
    start_image(memory + FEATURES_BYTES, turn, image, tile, sizes);
}

// The gradients of a pixel in eight rows, and of the one RUN_W further on.
INLINE Columns columns_at(uint features, Spot spot, uint pixel, uint channel) {
    const uint lane = get_local_id(0) % 32;
    Columns columns;
#if WITH_WGMMA
    const uint near = byte_in_patch(SHAPE(FEATURES), 0, 0, pixel, channel), far = byte_in_patch(SHAPE(FEATURES), 0, 0, pixel + RUN_W, channel);
    columns.descriptor = descriptor_of(features + byte_in_patch(SHAPE(FEATURES), spot.d, spot.h, spot.w, 0) + near, 0, far - near, LINE_BYTES);
#else
    EACH(n, CEIL_DIV(BLOCKS_N, 2))
        columns.pairs[n] = load_transposed(features + byte_in_patch(SHAPE(FEATURES), spot.d, spot.h + lane % 8, spot.w + pixel + lane / 8 % 2 * RUN_W,
                                                                    channel + 16 * n + (BLOCKS_N > 1 ? lane / 16 * 8 : 0)));
#endif
    return columns;
}

INLINE void multiply(float sums[BLOCKS_M][SLIDES][4 * BLOCKS_N], local uchar *memory, uint turn, const uint strands[BLOCKS_M], Owner own) {
    const uint image = LOCAL_ADDRESS(patch_in(memory + FEATURES_BYTES, SHAPE(IMAGE), turn));
    const uint features = LOCAL_ADDRESS(patch_in(memory, SHAPE(FEATURES), turn));
    SPOT_LOOP for (uint round = 0; round < CEIL_DIV(SPOTS, SHARERS); round++) {
        if (SPOTS % SHARERS && round * SHARERS + own.sharer >= SPOTS) break;
        const Spot spot = spot_at(round * SHARERS + own.sharer);
        const uint pixel = image + unswizzled_byte(SHAPE(IMAGE), spot.d * STEP_D, spot.h * STEP_H, spot.w * STEP_W, 0);
        Fragments fragments[BLOCKS_M];
        EACH(i, RUN_W * WITH_WGMMA) EACH(m, BLOCKS_M) load_fragments(fragments + m, pixel, strands[m], i);
        BEGIN_PRODUCTS();
        EACH(i, RUN_W) {
            const Columns columns = columns_at(features, spot, i, own.g * TILE_N + own.column);
            EACH(m, BLOCKS_M) {
                if (!WITH_WGMMA) load_fragments(fragments + m, pixel, strands[m], i);
                EACH(slide, SLIDES) add_product(sums[m][slide], fragments[m].at[i][slide], columns);
            }
        }
        END_PRODUCTS();
    }
    FINISH_PRODUCTS();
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
    local uchar memory[STAGED_BYTES > SHARED_BYTES ? STAGED_BYTES : SHARED_BYTES] __attribute__((aligned(1024)));
    const uint lane = get_local_id(0) % 32, warp = warp_index();
    index_t walker = get_group_id(0);
    const int first_k = digit(&walker, CEIL_DIV(K, TILE_N)) * TILE_N;
    const index_t first_g = digit(&walker, CEIL_DIV(G, TILE_G)) * TILE_G;
    Owner own = {.sharer = warp};
    own.pair = small_digit(&own.sharer, PAIR_WARPS) * BLOCKS_M;
    own.column = small_digit(&own.sharer, TILE_N / 8 / BLOCKS_N) * 8 * BLOCKS_N, own.g = small_digit(&own.sharer, TILE_G);
    own.sharer %= SHARERS;

    uint strands[BLOCKS_M], turn = 0;
    EACH(m, BLOCKS_M) strands[m] = strand_offset(2 * (own.pair + m) + lane / 8 % 2) +
                                   unswizzled_byte(SHAPE(IMAGE), 0, lane % 8 * STEP_H, lane / 16 * RUN_W * STEP_W, own.g * CHUNKS * 8);
    float sums[BLOCKS_M][SLIDES][4 * BLOCKS_N] = {0};
    EACH(m, BLOCKS_M) EACH(slide, SLIDES) PIN(sums[m][slide]);
    start_tile(memory, 0, image, features, tile_at(first_g, walker, sizes), first_k, sizes);
    ROLLED for (index_t next = walker + WALKERS; next < TILES + WALKERS; next += WALKERS, turn++) {
        finish_copies();
        if (COMES_RAW(SHAPE(IMAGE)) || COMES_RAW(SHAPE(FEATURES))) barrier(CLK_LOCAL_MEM_FENCE);
        settle(memory + FEATURES_BYTES, SHAPE(IMAGE));
        settle(memory, SHAPE(FEATURES));
        publish_columns();
        barrier(CLK_LOCAL_MEM_FENCE);
        if (BUFFERS == 1) multiply(sums, memory, turn, strands, own), barrier(CLK_LOCAL_MEM_FENCE);
        if (next < TILES) start_tile(memory, turn + 1, image, features, tile_at(first_g, next, sizes), first_k, sizes);
        if (BUFFERS == 2) multiply(sums, memory, turn, strands, own);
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
