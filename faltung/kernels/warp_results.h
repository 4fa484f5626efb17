// How a warp starts and stores its part of a product: ROW_BLOCKS blocks of 16 rows, ROW_BLOCK_PITCH apart, by WARP_COLUMNS columns.
// Those are a multiple of 32, or else all that there are.
//
// Lane t holds rows t / 4 + {0, 8} of columns 8 * j + 2 * (t % 4) + {0, 1} of a block, at sums[block][4 * j + ...].
#include "product.h"
#include "warps.h"

#define SUMS (WARP_COLUMNS / 2)

typedef VECTOR(sum_t, 8) octet_t;

// `count` threads of a warp, `distance` apart, exchange words, so that the i-th ends with word i of each.
INLINE void transpose_among_threads(uint *words, int count, int distance) {
    UNROLL for (int bit = 1; bit < count; bit *= 2)
        UNROLL for (int low = 0; low < count; low++) {
            if (low & bit) continue;
            const bool is_upper = get_local_id(0) & bit * distance;
            const uint got = from_lane_xor(is_upper ? words[low] : words[low + bit], bit * distance);
            words[low] = is_upper ? got : words[low], words[low + bit] = is_upper ? words[low + bit] : got;
        }
}

INLINE uint4 transposed_among_four(uint4 mine) {
    uint words[4] = {mine.x, mine.y, mine.z, mine.w};
    transpose_among_threads(words, 4, 1);
    return (uint4)(words[0], words[1], words[2], words[3]);
}

// A thread's sums in 8 columns of one of its 2 * ROW_BLOCKS rows, and in 32.
INLINE VECTOR(sum_t, 2) pair_at(sum_t sums[ROW_BLOCKS][SUMS], int row, int column) {
    if (column >= WARP_COLUMNS) return 0;
    return (VECTOR(sum_t, 2))(sums[row / 2][column / 2 + row % 2 * 2], sums[row / 2][column / 2 + row % 2 * 2 + 1]);
}

INLINE octet_t pairs_of(sum_t sums[ROW_BLOCKS][SUMS], int row, int column) {
    return (octet_t)(pair_at(sums, row, column), pair_at(sums, row, column + 8), pair_at(sums, row, column + 16), pair_at(sums, row, column + 24));
}

typedef struct { Target at[2 * ROW_BLOCKS]; } Rows;

INLINE Rows own_rows(Job job, index_t first_row, const Sizes sizes) {
    Rows rows;
    EACH(i, 2 * ROW_BLOCKS) rows.at[i] = row_target(sizes, job, first_row + i / 2 * ROW_BLOCK_PITCH + i % 2 * 8 + (int)get_local_id(0) % 32 / 4);
    return rows;
}

// Loads for what lies past an edge go to the origin. With no branch around them, they can wait side by side.
INLINE Site site_if(bool exists, Site site) {
    return (Site){exists ? site.out : STAND_IN(0), exists ? site.scale : STAND_IN(0), exists ? site.bias : STAND_IN(0),
                  exists ? site.residual : STAND_IN(0)};
}

#if RESIDUAL_FIRST
// The sums start from the residual. Now there are registers for all its loads to wait side by side, and later none.
INLINE void start_tile(sum_t sums[ROW_BLOCKS][SUMS], Job job, index_t first_row, index_t first_column, EPILOGUE_PARAMETERS) {
    const Rows rows = own_rows(job, first_row, sizes);
    uint4 runs[CEIL_DIV(WARP_COLUMNS, 32)][2 * ROW_BLOCKS];
    EACH(j, CEIL_DIV(WARP_COLUMNS, 32)) {
        const Target column = column_target(sizes, job, first_column + 32 * j + (int)get_local_id(0) % 4 * 8);
        EACH(i, 2 * ROW_BLOCKS)
            runs[j][i] = load_words_4(ELEMENT(RESIDUAL, residual, site_if(rows.at[i].count && column.count, site_add(rows.at[i].site, column.site)).residual));
    }
    EACH(j, CEIL_DIV(WARP_COLUMNS, 32)) EACH(i, 2 * ROW_BLOCKS) {
        uint words[4] = {runs[j][i].x, runs[j][i].y, runs[j][i].z, runs[j][i].w};
        transpose_among_threads(words, 4, 1);
        EACH(pair, WARP_COLUMNS < 32 ? WARP_COLUMNS / 8 : 4) {
            const float2 values = WIDEN(RESIDUAL_TYPE, float, 2, as_ushort2(words[pair])) * BETA;
            sums[i / 2][16 * j + 4 * pair + i % 2 * 2] = values.x, sums[i / 2][16 * j + 4 * pair + i % 2 * 2 + 1] = values.y;
        }
    }
}
#else
INLINE void start_tile(sum_t sums[ROW_BLOCKS][SUMS], Job job, index_t first_row, index_t first_column, EPILOGUE_PARAMETERS) {
    EACH(i, ROW_BLOCKS) EACH(j, SUMS) sums[i][j] = 0;
#ifdef RESIDUAL_TYPE  // comes from memory during the products
    const Rows rows = own_rows(job, first_row, sizes);
    UNROLL for (int j = 0; j < WARP_COLUMNS; j += 128) {
        const int own = j + get_local_id(0) % 4 * 32;
        const Target column = column_target(sizes, job, first_column + own);
        EACH(i, 2 * ROW_BLOCKS)
            if (own < WARP_COLUMNS && rows.at[i].count && column.count) PREFETCH(ELEMENT(RESIDUAL, residual, rows.at[i].site.residual + column.site.residual));
    }
#endif
}
#endif

#if WORD_ROWS
// The epilogue works on pairs, which leaves fewer words to exchange: each holds a pair from WORD_ROWS rows. Each thread
// then stores runs of 8 columns.
#define WORD_OF(pair) (JOIN(word_of_, WORD_ROWS)(pair))
#define word_of_1 as_uint
#define word_of_2 (uint)as_ushort

INLINE void store_tile(sum_t sums[ROW_BLOCKS][SUMS], Job job, index_t first_row, index_t first_column, EPILOGUE_PARAMETERS) {
    const int quarter = get_local_id(0) % 4;
    const Rows rows = own_rows(job, first_row, sizes);
    Channels of_rows[2 * ROW_BLOCKS], of_pair;
    EACH(i, 2 * ROW_BLOCKS * !COLUMNS_ARE_CHANNELS) of_rows[i] = channels_at(EPILOGUE_ARGUMENTS, site_if(rows.at[i].count, rows.at[i].site), ORIGIN, 2);
    UNROLL for (int j = 0; j < WARP_COLUMNS; j += 32) {
        uint words[2 * ROW_BLOCKS / WORD_ROWS][4] = {0};
        EACH(pair, WARP_COLUMNS < 32 ? WARP_COLUMNS / 8 : 4) {
            const Target held = column_target(sizes, job, first_column + j + pair * 8 + quarter * 2);
            if (COLUMNS_ARE_CHANNELS)
                of_pair = channels_at(EPILOGUE_ARGUMENTS, site_add(rows.at[0].site, site_if(held.count, held.site)), COLUMN_STEP(job), 2);
            EACH(i, 2 * ROW_BLOCKS) {
                if (!COLUMNS_ARE_CHANNELS) of_pair = of_rows[i];
                const uint word = WORD_OF(results_of(EPILOGUE_ARGUMENTS, of_pair, ORIGIN, ORIGIN, 2, pair_at(sums, i, j + 8 * pair)));
                words[i / WORD_ROWS][pair] = i % WORD_ROWS ? words[i / WORD_ROWS][pair] | word << 16 : word;
            }
        }
        const Target column = column_target(sizes, job, first_column + j + quarter * 8);
        EACH(i, 2 * ROW_BLOCKS) {
            uint *own = words[i / WORD_ROWS];
            if (i % WORD_ROWS == 0) transpose_among_threads(own, 4, 1);
            const uint4 run = {own[0], own[1], own[2], own[3]};
            global STORED(OUT_TYPE) *first = out + OUT_OFFSET + (rows.at[i].site.out + column.site.out);
            if (!rows.at[i].count || !column.count) continue;
            if (WORD_ROWS == 1) store_words_4(run, first);
            else store_words_2(i % 2 ? run.even >> 16 | run.odd & 0xffff0000u : run.even & 0xffffu | run.odd << 16, first);
        }
    }
}

#elif OUT_LANES > 1
// Threads exchange their sums, so that each has runs of 8 columns, or else keep their pairs.
INLINE void store_tile(sum_t sums[ROW_BLOCKS][SUMS], Job job, index_t first_row, index_t first_column, EPILOGUE_PARAMETERS) {
    const Rows rows = own_rows(job, first_row, sizes);
    UNROLL for (int j = 0; j < WARP_COLUMNS; j += 4 * OUT_LANES) {
        const Target column = column_target(sizes, job, first_column + j + (int)get_local_id(0) % 4 * OUT_LANES);
        Channels channels;
        if (COLUMNS_ARE_CHANNELS)
            channels = channels_at(EPILOGUE_ARGUMENTS, site_add(rows.at[0].site, site_if(column.count, column.site)), COLUMN_STEP(job), OUT_LANES);
        EACH(i, 2 * ROW_BLOCKS) {
            const bool exists = rows.at[i].count && column.count;
            const Site site = site_if(exists, site_add(rows.at[i].site, column.site));
#if OUT_LANES == 8
            octet_t run = pairs_of(sums, i, j);
            run.even = REINTERPRET(sum_t, 4)(transposed_among_four(as_uint4(run.even)));
            run.odd = REINTERPRET(sum_t, 4)(transposed_among_four(as_uint4(run.odd)));
#else
            const sums_t run = pair_at(sums, i, j);
#endif
            if (!COLUMNS_ARE_CHANNELS) channels = channels_at(EPILOGUE_ARGUMENTS, site, COLUMN_STEP(job), OUT_LANES);
            const results_t results = results_of(EPILOGUE_ARGUMENTS, channels, site, COLUMN_STEP(job), OUT_LANES, run);
            asm volatile("" : : "r"((uint)results.s0));  // or the compiler would move the loads into the branch
            if (exists) STORE_ALIGNED(OUT_TYPE, OUT_LANES, results, out + OUT_OFFSET + site.out);
        }
    }
}

#else
// Each warp stores 32 columns of one row at a time.
INLINE void store_tile(sum_t sums[ROW_BLOCKS][SUMS], Job job, index_t first_row, index_t first_column, EPILOGUE_PARAMETERS) {
    const uint lane = get_local_id(0) % 32, own_column = lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
    UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++) {
        Target rows[8];
        UNROLL for (int r = 0; r < 8; r++) {
            if (r && r < rows[0].count) rows[r] = (Target){site_add(rows[r - 1].site, ROW_STEP(job)), 1};
            else rows[r] = row_target(sizes, job, first_row + i / 2 * ROW_BLOCK_PITCH + i % 2 * 8 + r);
        }
        UNROLL for (int j = 0; j < WARP_COLUMNS; j += 32) {
            const Target column = column_target(sizes, job, first_column + j + own_column);
            uint words[8];
            vstore8(as_uint8(pairs_of(sums, i, j)), 0, words);
            transpose_among_threads(words, 8, 4);
            UNROLL for (int r = 0; r < 8; r++)
                if (rows[r].count && column.count)
                    store_one(EPILOGUE_ARGUMENTS, site_add(rows[r].site, column.site), REINTERPRET(sum_t, 1)(words[r]));
        }
    }
}

#endif
