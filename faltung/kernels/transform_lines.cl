// Winograd's transforms on a CPU, through local memory, in vectors of channels or filters. A work-group is one work-item.
//
// Images   A work-item takes PITCH channels of a run of blocks in one row of them, which spans COLUMNS columns.
// Filters  It takes PITCH channels of a vector of filters. Their points lie in strips, as register_tiles.cl reads them,
//          and with one point, all that happens is that packing. The points of a gradient have their filters last.
#include "lines.h"
#include "transforms.h"

DEFINE_LINE_LOAD(load_source, SOURCE_TYPE)
#if IN_PAIRS  // which are only packed
#define combine(factors, values, count) values[0]
#else
DEFINE_COMBINATION(combine, term_t, terms_t, true)
#endif

// `value` is an expression in i and j. The statement that follows gets each result in turn, at another i and j.
#define EACH_TRANSFORMED(result, value)                                                                  \
    const term_t down[TO_H][FROM_H] = MATRIX_H, across[TO_W][FROM_W] = MATRIX_W;                         \
    terms_t halfway[TO_W][FROM_H], result;                                                               \
    EACH(i, FROM_H) {                                                                                    \
        terms_t row[FROM_W];                                                                             \
        EACH(j, FROM_W) row[j] = value;                                                                  \
        EACH(j, TO_W) halfway[j][i] = combine(across[j], row, FROM_W);                                   \
    }                                                                                                    \
    EACH(j, TO_W) EACH(i, TO_H) if (result = combine(down[i], halfway[j], FROM_H), true)

#if !OF_FILTERS

#define RUN_BLOCKS (GAP_W * RUN_STEPS)
#define COLUMNS (GAP_W * (RUN_STEPS * STEP_W + (FROM_POINTS ? 0 : FROM_W - STEP_W)))

KERNEL transform_lines(global const STORED(SOURCE_TYPE) *restrict source, EPILOGUE_PARAMETERS) {
    local term_t rows[(FROM_POINTS ? TO_H : FROM_H) * COLUMNS * PITCH + LANES] __attribute__((aligned(128)));
    index_t rest = get_group_id(0);
    const index_t c = digit(&rest, CEIL_DIV(C, PITCH)) * PITCH;
    const int first = digit(&rest, CEIL_DIV(BLOCKS_W, RUN_BLOCKS)) * RUN_BLOCKS, row = digit(&rest, BLOCKS_H), d = digit(&rest, D);
    const index_t n = digit(&rest, N), g = rest;
    const int channels = min((index_t)PITCH, C - c), blocks = min((int)RUN_BLOCKS, (int)BLOCKS_W - first), w = IN_IMAGE(W, first, 0);
#if !FROM_POINTS
    const int columns = COLUMNS - (RUN_STEPS - CEIL_DIV(blocks, GAP_W)) * STEP_W * GAP_W;
    for (int i = 0; i < FROM_H; i++)
        STAGE_ROW(load_source, SOURCE, rows + i * COLUMNS * PITCH, PITCH, source, POSITION(SOURCE, g, n, c, d, IN_IMAGE(H, row, i), 0), w,
                  columns, within(IN_IMAGE(H, row, i), H) ? W : 0, channels);
#endif
    for (int block = 0; block < blocks; block++)
        for (int lane = 0; lane < channels; lane += LANES) {
            local term_t *corner = rows + (IN_IMAGE(W, block, 0) + PAD_W) * PITCH + lane;
#if FROM_POINTS
            global const term_t *point = source + POSITION(SOURCE, g, n, c + lane, d, row, first + block);
            EACH_TRANSFORMED(result, VLOAD(LANES, point + (i * FROM_W + j) * G * SOURCE_STRIDE_0))
                VSTORE(LANES, result, corner + (i * COLUMNS + j * GAP_W) * PITCH);
#else
            global term_t *point = out + POSITION(OUT, g, n, c + lane, d, row, first + block);
            EACH_TRANSFORMED(result, VLOAD(LANES, corner + (i * COLUMNS + j * GAP_W) * PITCH))
                VSTORE(LANES, result, point + (i * TO_W + j) * G * OUT_STRIDE_0);
#endif
        }
#if FROM_POINTS
    for (int i = 0; i < TO_H && IN_IMAGE(H, row, i) < H; i++)
        store_line(rows + i * COLUMNS * PITCH, PITCH, min((int)COLUMNS, (int)W - w), channels, TURNS, site_at(sizes, g, n, c, d, IN_IMAGE(H, row, i), w),
                   site_at(sizes, 0, 0, 0, 0, 0, 1), site_at(sizes, 0, 0, 1, 0, 0, 0), EPILOGUE_ARGUMENTS);
#endif
}

#else

// Local memory has the taps as the filter does: TAPS_LAST with no gaps, perhaps FLIPPED, or else any way.
#define TAPS (T * R * S)
#define BLOCK_H (FROM_POINTS ? TO_H : FROM_H)
#define BLOCK_W (FROM_POINTS ? TO_W : FROM_W)
#define KEPT_TAPS (TAPS / (BLOCK_H * BLOCK_W))
#define IN_LOCAL(c, tap) (taps + (TAPS_LAST ? (c) * TAPS + (FLIPPED ? TAPS - 1 - (tap) : (tap)) : (tap) * PITCH + (c)) * LANES)
#define TAP_OF(kept, i, j) (((kept) * BLOCK_H + (i)) * BLOCK_W + (j))

KERNEL transform_lines(global const STORED(SOURCE_TYPE) *restrict source, EPILOGUE_PARAMETERS) {
    local term_t taps[PITCH * TAPS * LANES] __attribute__((aligned(128)));
    index_t rest = get_group_id(0);
    const index_t first_c = digit(&rest, CEIL_DIV(C, PITCH)) * PITCH, first_k = digit(&rest, CEIL_DIV(K, STRIP)) * STRIP, g = rest;
    const int channels = min((index_t)PITCH, C - first_c);
    for (index_t k = first_k; k < first_k + STRIP; k += LANES) {
        const int filters = min(K - k, (index_t)LANES);
#if FROM_POINTS
        for (int kept = 0; kept < KEPT_TAPS && filters > 0; kept++)
            for (int c = 0; c < channels; c++) {
                global const term_t *point = source + SOURCE_OFFSET + g * SOURCE_STRIDE_0 + (kept * C + first_c + c) * FILTERS_PITCH + k;
                EACH_TRANSFORMED(result, VLOAD(LANES, point + (i * FROM_W + j) * G * SOURCE_STRIDE_0)) VSTORE(LANES, result, IN_LOCAL(c, TAP_OF(kept, i, j)));
            }
        for (int tap = 0; tap < (TAPS_LAST ? 1 : TAPS); tap++)
            store_line(IN_LOCAL(0, tap), LANES, TAPS_LAST ? TAPS * channels : channels, filters, TURNS,
                       site_at(sizes, g, k, first_c, tap / (R * S), tap / S % R, tap % S), site_at(sizes, 0, 0, !TAPS_LAST, 0, 0, TAPS_LAST),
                       site_at(sizes, 0, 1, 0, 0, 0, 0), EPILOGUE_ARGUMENTS);
#else
        const int lines = !TAPS_LAST ? TAPS : SOURCE_STRIDE_2 == TAPS ? 1 : channels;
        for (int i = 0; i < lines && filters > 0; i++) {
            const int c = TAPS_LAST ? i : 0, tap = TAPS_LAST ? FLIPPED * (TAPS - 1) : i;
            const Line line = {POSITION(SOURCE, g, k, first_c + c, tap / (R * S), tap / S % R, tap % S), TAPS_LAST ? 1 : SOURCE_STRIDE_2,
                               SOURCE_STRIDE_1, TAPS * channels / lines, filters};
            load_source(IN_LOCAL(c, tap), LANES, source, SOURCE_END, line);
        }
        for (int kept = 0; kept < KEPT_TAPS; kept++)
            for (int c = 0; c < channels; c++) {
                global term_t *point = out + g * OUT_STRIDE_0 + first_k * KEPT_TAPS * C + (kept * C + first_c + c) * STRIP + k - first_k;
                EACH_TRANSFORMED(result, filters > 0 ? VLOAD(LANES, IN_LOCAL(c, TAP_OF(kept, i, j))) : 0)
                    VSTORE(LANES, result, point + (i * TO_W + j) * G * OUT_STRIDE_0);
            }
#endif
    }
}

#endif
