// Forward pass and data gradient on tensor cores, for few channels: each element of the image is loaded once a tile.
//
// Tile   A work-group keeps the weights of TILE_G groups by TILE_N columns in local memory. Each of its teams takes every
//        WALKERS-th tile of pixels. A team's four warps take turns at tasks: a spot by 8 * BLOCKS_N columns of one group.
// Flow   While one team waits for its patch, others multiply. With two BUFFERS, a team's next patch comes as it works.
// Phases share one window, and a tap that does not reach a phase has weight 0.
#include "patch_results.h"

#define TEAMS (GROUP_SIZE / TEAM_SIZE)
#define TILE_BLOCKS (TILE_N / 8)
#define STEP_BYTES (TILE_BLOCKS * 256)  // of the weights for a pair of strands and a slide
#define TASK_SPOTS (WITH_WGMMA ? CEIL_DIV(SPOTS, 4) * 4 : SPOTS)  // whose four warps share their columns

// The filter's tap that joins a tap of the window to a phase, or -1.
INLINE int filter_tap(int tap, int phase, int phases, int corner, int gap, int pad, int dilation, int taps) {
    const int reach = phase + pad - (corner + tap * gap) * phases;
    return !BACKWARD ? tap : reach >= 0 && reach % dilation == 0 && reach / dilation < taps ? reach / dilation : -1;
}
#define FILTER_TAP(axis, tap, phase, taps) \
    filter_tap(tap, phase, PHASES_##axis, CORNER_##axis, GAP_##axis, PAD_##axis, DILATION_##axis, taps)

INLINE bool find_weight(index_t *position, index_t g, uint number, Tap tap, const Sizes sizes) {
    const Column column = column_at(number);
    const int t = FILTER_TAP(D, tap.d, column.d, T), r = FILTER_TAP(H, tap.h, column.h, R), s = FILTER_TAP(W, tap.w, column.w, S);
    const int member = column.k / (K / MERGED), k = column.k % (K / MERGED), c = tap.c - member * (C / MERGED);
    *position = POSITION(WEIGHTS, g * MERGED + member, k, c, t, r, s);
    return (g < G) & (number < COLUMNS) & tap.exists & (t >= 0) & (r >= 0) & (s >= 0) & within(c, C / MERGED);
}

// As [group][pair][slide][block][strand][column], a unit each. Neighbours take COLUMNS_FIRST columns, and then taps.
INLINE void stage_weights(local uchar *filters, global const ushort *weights, index_t first_g, uint first_column, const Sizes sizes) {
    _Pragma("unroll 3") for (uint i = get_local_id(0); i < TILE_G * 2 * PAIRS * SLIDES * TILE_N; i += GROUP_SIZE) {
        uint g = i, column = small_digit(&g, COLUMNS_FIRST);
        const uint slide = small_digit(&g, SLIDES), strand = small_digit(&g, 2 * PAIRS);
        column += small_digit(&g, TILE_N / COLUMNS_FIRST) * COLUMNS_FIRST;
        const uint dealt = column / (4 * RUN) * 4 * RUN + column % RUN / 2 * 8 + column % (4 * RUN) / RUN * 2 + column % 2;
        local uchar *to = filters + ((g * PAIRS + strand / 2) * SLIDES + slide) * STEP_BYTES + dealt / 8 * 256 + strand % 2 * 128 + dealt % 8 * 16;
        uint halves[8] = {0};
        EACH(j, WEIGHTS_ARE_COPIED ? 1 : 8) {
            index_t position;
            const bool exists = find_weight(&position, first_g + g, first_column + column, tap_of(strand, slide, j), sizes);
            if (WEIGHTS_ARE_COPIED) start_copy(to, weights + position, 16, exists);
            else if (exists) halves[j] = weights[position];
        }
        if (!WEIGHTS_ARE_COPIED) put_chunk(to, halves, 8);
    }
}

INLINE Columns columns_at(uint filters, uint offset) {
    Columns columns;
#if WITH_WGMMA
    columns.descriptor = descriptor_of(filters, 128, 256, 0) + offset / 16;
#else
    EACH(n, CEIL_DIV(BLOCKS_N, 2)) columns.pairs[n] = load_plain(filters + offset + 512 * n + get_local_id(0) % (BLOCKS_N > 1 ? 32 : 16) * 16);
#endif
    return columns;
}

INLINE void multiply(float sums[RUN_W][4 * BLOCKS_N], uint pixel, local const uint *offsets, uint filters) {
    EACH(i, RUN_W) {
        EACH(j, 4 * BLOCKS_N) sums[i][j] = 0;
        PIN(sums[i]);
    }
    PAIR_LOOP for (int pair = 0; pair < PAIRS; pair++) {
        const uint strand = offsets[2 * pair];
        Fragments fragments;
        EACH(i, RUN_W) load_fragments(&fragments, pixel, strand, i);
        BEGIN_PRODUCTS();
        EACH(slide, SLIDES) {
            const Columns columns = columns_at(filters, (pair * SLIDES + slide) * STEP_BYTES);
            EACH(i, RUN_W) add_product(sums[i], fragments.at[i][slide], columns);
        }
        END_PRODUCTS();
    }
    FINISH_PRODUCTS();
    EACH(i, RUN_W) PIN(sums[i]);
}

KERNEL patch_mma(global const ushort *restrict image, global const ushort *restrict weights, EPILOGUE_PARAMETERS) {
    local uchar filters[TILE_G * PAIRS * SLIDES * STEP_BYTES] __attribute__((aligned(128)));
    local uchar patches[TEAMS][IMAGE_BYTES] __attribute__((aligned(128)));
    local kept_t results[TEAMS][RESULT_ELEMENTS] __attribute__((aligned(32)));
    local uint offsets[2 * PAIRS];
    const uint lane = get_local_id(0) % 32, warp = warp_index(), team = warp / 4;
    index_t rest = get_group_id(0);
    const uint first_column = digit(&rest, CEIL_DIV(COLUMNS, TILE_N)) * TILE_N, first_k = GATHERS_RESULTS ? first_column : 0;
    const index_t first_g = digit(&rest, CEIL_DIV(G, TILE_G)) * TILE_G, walker = rest + team * (WALKERS / TEAMS);

    if (walker < TILES) start_image(patches[team], 0, image, tile_at(first_g, walker, sizes), sizes);
    stage_weights(filters, weights, first_g, first_column, sizes);
    for (uint strand = get_local_id(0); strand < 2 * PAIRS; strand += GROUP_SIZE) offsets[strand] = strand_offset(strand);
    finish_copies();
    publish_columns();
    barrier(CLK_LOCAL_MEM_FENCE);
    uint turn = 0;
    ROLLED for (index_t number = walker; number < TILES; number += WALKERS) {
        const Corner tile = tile_at(first_g, number, sizes), next = tile_at(first_g, number + WALKERS, sizes);
        const uint patch = LOCAL_ADDRESS(patch_in(patches[team], SHAPE(IMAGE), turn++));
        if (COMES_RAW(SHAPE(IMAGE))) settle(patches[team], SHAPE(IMAGE)), meet_team();
        if (BUFFERS == 2 && number + WALKERS < TILES) start_image(patches[team], turn, image, next, sizes);
        ROLLED for (uint task = warp % 4; task < TASK_SPOTS * TILE_G * TILE_BLOCKS / BLOCKS_N; task += 4) {
            uint g = task;
            const uint place = small_digit(&g, TASK_SPOTS), block = small_digit(&g, TILE_BLOCKS / BLOCKS_N) * BLOCKS_N;
            const Spot spot = spot_at(min(place, (uint)SPOTS - 1));
            const uint pixel = patch + unswizzled_byte(SHAPE(IMAGE), spot.d * STEP_D, (spot.h + lane % 8) * STEP_H,
                                                       (spot.w + lane / 8 % 2 * RUN_W) * STEP_W, g * CHUNKS * 8);
            float sums[RUN_W][4 * BLOCKS_N];
            multiply(sums, pixel, offsets + lane / 16, LOCAL_ADDRESS(filters) + g * PAIRS * SLIDES * STEP_BYTES + block * 256);
            const Place first = {g, 0, spot.d, spot.h + lane / 4, spot.w};
            if (place < SPOTS) finish_task(sums, results[team], first, tile, first_k, first_column + 8 * block + lane % 4 * RUN, EPILOGUE_ARGUMENTS);
        }
        if (BUFFERS == 1 || GATHERS_RESULTS) meet_team();
        if (BUFFERS == 1 && number + WALKERS < TILES) start_image(patches[team], turn, image, next, sizes);
#if GATHERS_RESULTS
        store_gathered(results[team], tile, first_k, EPILOGUE_ARGUMENTS);
#endif
        finish_copies();
        meet_team();
    }
}
