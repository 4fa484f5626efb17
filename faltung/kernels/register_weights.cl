// The weight gradient on a CPU, with vectors along the filters. A work-group is one work-item.
//
// Tile   PITCH channels by TILE_K filters, at all taps of one depth, over one split: SPLIT_TILES tiles of TILE_H rows by
//        TILE_W pixels. A run is RUN channels of one tap.
// Flow   Each tile's patch of the image goes to local memory with its channels last, and then one strip of dy at a time.
//        IN_PLACE, both are read as they lie.
#include "register_tile.h"

#define PATCH_W ((TILE_W - 1) * STEP_W + SPAN_W)
#define TAP_RUNS (MEMBER_WIDTH ? 1 : CEIL_DIV(PITCH, RUN))
#define TAP_ROWS (TAP_RUNS * RUN)
// The totals' rows lie as the result does.
#define CHANNEL_PITCH (TAPS_LAST ? R * S * TILE_K : TILE_K)
#define TAP_PITCH (TAPS_LAST ? TILE_K : TAP_ROWS * TILE_K)
#define SPARE (R * S * TAP_ROWS * TILE_K)

#if IN_PLACE
#define term_space global
#define COLUMN_PITCH C
#define ROW_PITCH IMAGE_STRIDE_4
#define TERMS_PITCH K
#else
#define term_space local
#define COLUMN_PITCH PITCH
#define ROW_PITCH (PATCH_W * PITCH)
#define TERMS_PITCH STRIP
#endif

DEFINE_LINE_LOAD(load_operand, OPERAND_TYPE)

// `coming` is a vector of the next strip's first pixel. Asked for pixel by pixel, those arrive during the products.
INLINE Tile multiply(term_space const term_t *patch, const int *offsets, term_space const term_t *terms, global const operand_t *coming,
                     int rows, int columns, const Sizes sizes) {
    Tile tile;
    clear_tile(&tile);
    term_space const term_t *runs[SLOTS];
    EACH(i, SLOTS) runs[i] = patch + offsets[i];
    ROLLED for (int h = 0; h < rows; h++) {
        long at = h * STEP_H * ROW_PITCH;
        ROLLED for (int w = 0; w < columns; w++, at += STEP_W * COLUMN_PITCH, terms += TERMS_PITCH) {
            if (STRIP_AHEAD) PREFETCH(coming + (long)h * FEATURES_STRIDE_4 + (long)w * FEATURES_STRIDE_5);
            ADD_TERM(tile, MEMBER_WIDTH ? of_own_group(VLOAD(LANES, runs[i] + at), j) : (terms_t)runs[i][at + j], terms);
        }
    }
    return tile;
}

KERNEL register_weights(global const operand_t *restrict image, global const operand_t *restrict features, EPILOGUE_PARAMETERS) {
    local term_t patch[PATCH_ROOM + LANES] __attribute__((aligned(64)));
    local term_t strip[MOST_PIXELS * STRIP] __attribute__((aligned(64)));
    local sum_t totals[SPARE + (RUN - 1) * CHANNEL_PITCH + TILE_K + LANES] __attribute__((aligned(128)));
    index_t rest = get_group_id(0);
    const index_t first_c = digit(&rest, CEIL_DIV(C, PITCH)) * PITCH, first_k = digit(&rest, CEIL_DIV(K, TILE_K)) * TILE_K;
    const int t = digit(&rest, T), channels = min((index_t)PITCH, C - first_c), filters = min((index_t)TILE_K, K - first_k);
    const index_t near_g = MEMBER_WIDTH ? digit(&rest, G) : 0, split = digit(&rest, SPLITS), g = near_g + rest;
    const int tap_rows = MEMBER_WIDTH ? MEMBER_WIDTH : channels;

    int offsets[R * S * TAP_RUNS + SLOTS], slots[R * S * TAP_RUNS + SLOTS], runs = 0;
    for (int tap = 0; tap < R * S; tap++)
        for (int c = 0; c < tap_rows; c += RUN, runs++) {
            offsets[runs] = tap / S * DILATION_H * ROW_PITCH + tap % S * DILATION_W * COLUMN_PITCH + c;
            slots[runs] = tap * TAP_PITCH + c * CHANNEL_PITCH;
        }
    for (int i = runs; i < runs + SLOTS; i++) offsets[i] = 0, slots[i] = SPARE;

    bool is_first = true;
    for (index_t number = 0; number < SPLIT_TILES; number++) {
        index_t n = split * SPLIT_TILES + number;
        const int q = digit(&n, CEIL_DIV(Q, TILE_W)) * TILE_W, p = digit(&n, CEIL_DIV(P, TILE_H)) * TILE_H, o = digit(&n, O);
        const int d = o * STEP_D - PAD_D + t * DILATION_D, h = p * STEP_H - PAD_H;
        const int rows = min((int)TILE_H, (int)P - p), columns = min((int)TILE_W, (int)Q - q);
        if (n >= N || !within(d, D)) continue;
        for (int row = 0; row < (rows - 1) * STEP_H + SPAN_H && !IN_PLACE; row++)
            STAGE_ROW(load_operand, IMAGE, patch + row * PATCH_W * PITCH, PITCH, image, POSITION(IMAGE, g, n, first_c, d, h + row, 0),
                      q * STEP_W - PAD_W, PATCH_W, within(h + row, H) ? W : 0, channels);
        const int next_q = q + TILE_W < Q ? q + TILE_W : 0, next_p = next_q ? p : p + rows, steps = CEIL_DIV(runs, SLOTS);
        Ahead image_ahead = AHEAD(IMAGE, image, POSITION(IMAGE, g, n, first_c, d, next_p * STEP_H - PAD_H, next_q * STEP_W - PAD_W),
                                  (rows - 1) * STEP_H + SPAN_H, PATCH_W, channels, steps * CEIL_DIV(filters, STRIP));
        for (int k = 0; k < filters; k += STRIP) {
            const index_t next = k + STRIP < filters ? POSITION(FEATURES, g, n, first_k + k + STRIP, o, p, q) : POSITION(FEATURES, g, n, first_k, o, next_p, next_q);
            Ahead features_ahead = AHEAD(FEATURES, features, next, rows, columns, min(filters, STRIP), steps);
            for (int row = 0; row < rows && !IN_PLACE; row += JOINS_ROWS ? rows : 1) {
                const Line line = {POSITION(FEATURES, g, n, first_k + k, o, p + row, q), FEATURES_STRIDE_5, FEATURES_STRIDE_2,
                                   JOINS_ROWS ? rows * columns : columns, min(filters - k, STRIP)};
                load_operand_row(strip + row * columns * STRIP, STRIP, features, FEATURES_END, line, 0, 0);
            }
            for (int run = 0; run < runs; run += SLOTS) {
                ask_ahead(&image_ahead);
                if (!STRIP_AHEAD) ask_ahead(&features_ahead);
                global const operand_t *coming = features + next + run / SLOTS % VECTORS * LANES;
#if IN_PLACE
                const Tile tile = multiply(image + POSITION(IMAGE, g, n, first_c, d, h, q * STEP_W), offsets + run,
                                           features + POSITION(FEATURES, g, n, first_k + k, o, p, q), coming, rows, columns, sizes);
#else
                const Tile tile = multiply(patch, offsets + run, strip, coming, rows, columns, sizes);
#endif
                add_to_totals(totals + k, slots + run, CHANNEL_PITCH, &tile, is_first);
            }
        }
        is_first = false;
    }

    for (int i = 0; i < SPARE && is_first; i++) totals[i] = 0;
    for (int tap = 0; tap < (TAPS_LAST ? 1 : R * S); tap++) {
        Site site = site_at(sizes, g, first_k, first_c, t, tap / S, tap % S);
        site.out += split * SPLIT_STRIDE;
        store_line(totals + tap * TAP_PITCH, TILE_K, TAPS_LAST ? R * S * tap_rows : tap_rows, filters, TURNS, site,
                   site_at(sizes, 0, 0, !TAPS_LAST, 0, TAPS_LAST && S == 1, TAPS_LAST && S > 1), site_at(sizes, 0, 1, 0, 0, 0, 0), EPILOGUE_ARGUMENTS);
    }
}
