// Forward pass and data gradient on a CPU, with vectors along the filters. A work-group is one work-item.
//
// Tile    TILE_H rows by TILE_W pixels by TILE_K filters, in every phase of the width. A run is RUN pixels of a row.
// Flow    For each tap in depth and each PITCH channels, the tile's patch of the image goes to local memory, with its
//         channels last. IN_PLACE, the image is read as it lies. Then each strip of the weights passes all the runs.
// Weights are packed as [group][strip][t][r][s][channel][STRIP]. With STAGES_STRIPS they have one tap and their filters
//         last, and each strip goes to local memory instead of the patch.
#include "register_tile.h"

#define TERMS (MEMBER_WIDTH ? MEMBER_WIDTH : C)  // of one tap
#define STRIP_STRIDE ((index_t)T * R * S * TERMS * STRIP)
#define PATCH_W ((TILE_W - 1) * STEP_W + SPAN_W)
#define RESULT_ROW (TILE_W * PHASES_W)

#if IN_PLACE
#define patch_space global
#define COLUMN_PITCH PIXEL_STRIDE
#define ROW_PITCH IMAGE_STRIDE_4
#else
#define patch_space local
#define COLUMN_PITCH PITCH
#define ROW_PITCH (PATCH_W * PITCH)
#endif

#if STAGES_STRIPS
#define strip_space local
#else
#define strip_space global
#endif

#define JOINS_TAPS (!BACKWARD && !MEMBER_WIDTH && DILATION_W == 1 && COLUMN_PITCH == C && PITCH == C)  // a row's terms are adjacent

DEFINE_LINE_LOAD(load_image, OPERAND_TYPE)

// `ahead` is how far on the weights are that come next. Each tile asks for a part of them.
INLINE Tile multiply(patch_space const term_t *patch, const int *offsets, strip_space const term_t *strip, index_t ahead, Window high,
                     Window wide, int channels, const Sizes sizes) {
    Tile tile;
    clear_tile(&tile);
    patch_space const term_t *runs[SLOTS];
    EACH(i, SLOTS) runs[i] = patch + offsets[i];
    ROLLED for (int r = 0; r < high.taps; r++)
        ROLLED for (int s = 0; s < (JOINS_TAPS ? 1 : wide.taps); s++) {
            long at = (high.shift + r * TAP_STEP(H) - CORNER_H) * ROW_PITCH + (wide.shift + s * TAP_STEP(W) - CORNER_W) * COLUMN_PITCH;
            strip_space const term_t *terms = strip + ((high.first_tap + r * SKIP_H) * S + wide.first_tap + s * SKIP_W) * TERMS * STRIP;
#if MEMBER_WIDTH
            EACH(c, MEMBER_WIDTH) ADD_TERM(tile, of_own_group(VLOAD(LANES, runs[i] + at + j * STEP_W * COLUMN_PITCH + v * LANES), c), terms + c * STRIP);
#else
            TERM_LOOP for (int c = 0; c < (JOINS_TAPS ? S * C : channels); c++, at++, terms += STRIP) {
                if (WEIGHTS_AHEAD) PREFETCH(terms + ahead);
                ADD_TERM(tile, runs[i][at + j * STEP_W * COLUMN_PITCH], terms);
            }
#endif
        }
    return tile;
}

KERNEL register_tiles(global const operand_t *restrict image, global const term_t *restrict weights, EPILOGUE_PARAMETERS) {
    local term_t staged[PATCH_ROOM + LANES] __attribute__((aligned(64)));
    local sum_t totals[TOTALS_ROOM + LANES] __attribute__((aligned(128)));
    index_t rest = get_group_id(0);
    const index_t near_g = NEAR_GROUPS ? digit(&rest, G) : 0;
    const int first_q = digit(&rest, CEIL_DIV(Q, TILE_W)) * TILE_W, phase_h = digit(&rest, LIVE_PHASES_H);
    const int first_p = digit(&rest, CEIL_DIV(P, TILE_H)) * TILE_H, d = digit(&rest, RESULT_D);
    const index_t n = digit(&rest, N), first_k = digit(&rest, CEIL_DIV(K, TILE_K)) * TILE_K, g = near_g + rest;
    const int rows = min((int)TILE_H, (int)CEIL_DIV(RESULT_H - phase_h, PHASES_H) - first_p), filters = min((index_t)TILE_K, K - first_k);
    const int columns = min((int)RESULT_ROW, (int)RESULT_W - first_q * PHASES_W), row_runs = CEIL_DIV(min((int)TILE_W, (int)Q - first_q), RUN);
    const Window deep = WINDOW(D, T, d % PHASES_D), high = WINDOW(H, R, phase_h);
    const Site corner = site_at(sizes, g, n, first_k, d, first_p * PHASES_H + phase_h, first_q * PHASES_W);
    if (rows <= 0) return;

    // Runs that fill up the last tile read the last true one again, and have totals of their own.
    const int runs = rows * row_runs;
    int offsets[MOST_RUNS + SLOTS], slots[MOST_RUNS + SLOTS];
    for (int i = 0, h = 0, w = 0; i < runs + SLOTS; i++) {
        offsets[i] = h * STEP_H * ROW_PITCH + w * STEP_W * COLUMN_PITCH;
        slots[i] = STORES_DIRECTLY ? DISTANCE(OUT, 0, 0, 0, 0, h * PHASES_H, w * PHASES_W) : (i < runs ? h * RESULT_ROW + w * PHASES_W : TILE_H * RESULT_ROW) * TILE_K;
        if (i + 1 < runs && (w += RUN) == row_runs * RUN) w = 0, h++;
    }

    // The next pass most likely starts here.
#define NEXT_PATCH                                                                                       \
    (c + PITCH < C ? PITCH * IMAGE_STRIDE_2 : t + 1 < deep.taps ? TAP_STEP(D) * IMAGE_STRIDE_3 - c * IMAGE_STRIDE_2 : next_job - c * IMAGE_STRIDE_2)
    const index_t next_job = G > 1 && NEAR_GROUPS ? IMAGE_STRIDE_0 : first_q + TILE_W < Q ? TILE_W * STEP_W * IMAGE_STRIDE_5
                                                  : TILE_H * STEP_H * IMAGE_STRIDE_4 - first_q * STEP_W * IMAGE_STRIDE_5;
    bool is_first = true;
    for (int t = 0; t < deep.taps; t++) {
        const int from_d = d / PHASES_D * STEP_D + deep.shift + t * TAP_STEP(D), h = first_p * STEP_H + CORNER_H, w = first_q * STEP_W + CORNER_W;
        for (index_t c = 0; c < C && within(from_d, D); c += PITCH, is_first = false) {
            const int channels = C % PITCH ? min((index_t)PITCH, C - c) : PITCH;
#if IN_PLACE
            global const term_t *patch = image + POSITION(IMAGE, g, n, c, from_d, h, w);
#else
            local const term_t *patch = staged;
            for (int row = 0; row < (rows - 1) * STEP_H + SPAN_H; row++)
                STAGE_ROW(load_image, IMAGE, staged + row * ROW_PITCH, PITCH, image, POSITION(IMAGE, g, n, c, from_d, h + row, 0), w, PATCH_W,
                          within(h + row, H) ? W : 0, channels);
#endif
            const int tiles = CEIL_DIV(filters, STRIP) * PHASES_W * CEIL_DIV(runs, SLOTS);
            Ahead image_ahead = AHEAD(IMAGE, image, POSITION(IMAGE, g, n, c, from_d, h, w) + NEXT_PATCH, (rows - 1) * STEP_H + SPAN_H, PATCH_W, channels, tiles);
            for (int k = 0; k < filters; k += STRIP) {
#if STAGES_STRIPS
                const Line line = {POSITION(WEIGHTS, g, first_k + k, c, 0, 0, 0), WEIGHTS_STRIDE_2, 1, channels, min(filters - k, STRIP)};
                load_image_row(staged, STRIP, weights, WEIGHTS_END, line, 0, 0);
                local const term_t *strip = staged;
#else
                global const term_t *strip = weights + g * WEIGHTS_STRIDE_0 + (first_k + k) / STRIP * STRIP_STRIDE +
                                             ((deep.first_tap + t * SKIP_D) * R * S * TERMS + c) * STRIP;
#endif
                const index_t ahead = k + STRIP < filters || c + PITCH >= C ? STRIP_STRIDE : PITCH * STRIP - k / STRIP * STRIP_STRIDE;
                ROLLED for (int phase = 0; phase < PHASES_W; phase++)
                    for (int run = 0; run < runs; run += SLOTS) {
                        ask_ahead(&image_ahead);
                        const Tile tile = multiply(patch, offsets + run, strip, ahead + run / SLOTS % VECTORS * LANES, high, WINDOW(W, S, phase), channels, sizes);
#if STORES_DIRECTLY
                        global STORED(OUT_TYPE) *first = out + OUT_OFFSET + corner.out + DISTANCE(OUT, 0, 0, k, 0, 0, phase);
                        if (PREFETCHES && run + 2 * SLOTS < runs)  // where the tile after the next will go
                            EACH_SUM(i, j, v) PREFETCH(first + slots[run + 2 * SLOTS + i] + j * PHASES_W * OUT_STRIDE_5 + v * LANES);
                        EACH_SUM(i, j, v)
                            VSTORE(LANES, NARROW(OUT_TYPE, LANES, tile.at[i][j][v]), first + slots[run + i] + j * PHASES_W * OUT_STRIDE_5 + v * LANES);
#else
                        add_to_totals(totals + phase * TILE_K + k, slots + run, PHASES_W * TILE_K, &tile, is_first);
#endif
                    }
            }
        }
    }
#if !STORES_DIRECTLY
    for (int i = 0; i < rows * RESULT_ROW * TILE_K && is_first; i++) totals[i] = 0;
    for (int row = 0; row < rows; row += JOINS_ROWS ? rows : 1)
        store_line(totals + row * RESULT_ROW * TILE_K, TILE_K, JOINS_ROWS ? rows * columns : columns, filters, TURNS,
                   site_add(corner, site_at(sizes, 0, 0, 0, 0, row * PHASES_H, 0)), site_at(sizes, 0, 0, 0, 0, 0, 1), site_at(sizes, 0, 0, 1, 0, 0, 0),
                   EPILOGUE_ARGUMENTS);
#endif
}
