// How a warp stores its part of a product: ROW_BLOCKS blocks of 16 rows, ROW_BLOCK_PITCH apart, by WARP_COLUMNS columns.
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

// A thread's sums in 32 columns of one of its 2 * ROW_BLOCKS rows: four pairs, 8 columns apart.
INLINE octet_t pairs_of(sum_t sums[ROW_BLOCKS][SUMS], int row, int column) {
    const sum_t *s = sums[row / 2] + column / 2 + row % 2 * 2;
    return (octet_t)(s[0], s[1], s[4], s[5], s[8], s[9], s[12], s[13]);
}

#if OUT_LANES == 8

// Each thread stores runs of 8 columns.
INLINE void store_tile(sum_t sums[ROW_BLOCKS][SUMS], Job job, index_t first_row, index_t first_column, EPILOGUE_PARAMETERS) {
    const uint lane = get_local_id(0) % 32;
    Target rows[2 * ROW_BLOCKS];
    UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++) rows[i] = row_target(sizes, job, first_row + i / 2 * ROW_BLOCK_PITCH + i % 2 * 8 + lane / 4);
    UNROLL for (int j = 0; j < WARP_COLUMNS; j += 32) {
        const Target column = column_target(sizes, job, first_column + j + lane % 4 * 8);
        Channels channels;
        if (COLUMNS_ARE_CHANNELS && column.count)
            channels = channels_at(EPILOGUE_ARGUMENTS, site_add(rows[0].site, column.site), COLUMN_STEP(job), 8);
        UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++) {
            const Site site = site_add(rows[i].site, column.site);
            octet_t run = pairs_of(sums, i, j);
#if ROUND_FIRST  // half the words to exchange
            const uint4 words = transposed_among_four(as_uint4(NARROW(OUT_TYPE, 8, run)));
            if (rows[i].count && column.count) ALIGNED(global, uint, 4, out + OUT_OFFSET + site.out) = words;
#else
            run.even = REINTERPRET(sum_t, 4)(transposed_among_four(as_uint4(run.even)));
            run.odd = REINTERPRET(sum_t, 4)(transposed_among_four(as_uint4(run.odd)));
            if (!rows[i].count || !column.count) continue;
            if (!COLUMNS_ARE_CHANNELS) channels = channels_at(EPILOGUE_ARGUMENTS, site, COLUMN_STEP(job), 8);
            store_with(EPILOGUE_ARGUMENTS, channels, site, COLUMN_STEP(job), 8, run);
#endif
        }
    }
}

#elif OUT_LANES == 2

// Four threads store 8 columns, as they hold them.
INLINE void store_tile(sum_t sums[ROW_BLOCKS][SUMS], Job job, index_t first_row, index_t first_column, EPILOGUE_PARAMETERS) {
    const uint lane = get_local_id(0) % 32;
    Target rows[2 * ROW_BLOCKS];
    UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++) rows[i] = row_target(sizes, job, first_row + i / 2 * ROW_BLOCK_PITCH + i % 2 * 8 + lane / 4);
    UNROLL for (int j = 0; j < WARP_COLUMNS; j += 8) {
        const Target column = column_target(sizes, job, first_column + j + lane % 4 * 2);
        UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++)
            if (rows[i].count && column.count)
                store_result(EPILOGUE_ARGUMENTS, site_add(rows[i].site, column.site), COLUMN_STEP(job), 2,
                             (sums_t)(sums[i / 2][j / 2 + i % 2 * 2], sums[i / 2][j / 2 + i % 2 * 2 + 1]));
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
