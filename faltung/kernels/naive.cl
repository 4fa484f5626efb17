// The reference: convolution from its definition. It shares the types and the epilogue with the other kernels,
// and none of their index arithmetic.
//
// Of x and y, one is the FINE tensor and the other the COARSE one; per axis, coarse position i and filter tap t meet
// fine position i * step - pad + t * dilation. The filter's axes 1 and 2 are the coarse and the fine channel.
//
// Tile   A work-item owns BLOCK x BLOCK sums, so that a real layer is checked in seconds on a CPU.
// Sums   In double or int. On a device without double, in float with a running compensation.
#include "epilogue.h"

typedef struct { sum_t sum[BLOCK][BLOCK], lost[BLOCK][BLOCK]; } Block;

INLINE void accumulate(Block *block, int i, int j, sum_t term) {
#if COMPENSATED
    const sum_t corrected = term - block->lost[i][j], sum = block->sum[i][j] + corrected;
    block->lost[i][j] = isfinite(sum) ? (sum - block->sum[i][j]) - corrected : 0;
    block->sum[i][j] = sum;
#else
    block->sum[i][j] += term;
#endif
}

// Adds the outer product of two runs of elements. A run that ends early repeats its last element.
INLINE void add_products(Block *block, global const STORED(A_TYPE) *a, index_t a_stride, index_t a_count,
                         global const STORED(B_TYPE) *b, index_t b_stride, index_t b_count) {
    sum_t left[BLOCK], right[BLOCK];
    UNROLL for (int i = 0; i < BLOCK; i++) {
        left[i] = READ(A_TYPE, sum_t, 1, a + min((index_t)i, a_count - 1) * a_stride);
        right[i] = READ(B_TYPE, sum_t, 1, b + min((index_t)i, b_count - 1) * b_stride);
    }
    UNROLL for (int i = 0; i < BLOCK; i++)
        UNROLL for (int j = 0; j < BLOCK; j++) accumulate(block, i, j, left[i] * right[j]);
}

// The position in the source that a filter tap joins to position i of the result, or -1 if there is none.
INLINE int partner(int i, int tap, int step, int pad, int dilation, int fine_size, int coarse_size) {
#if RESULT_IS_COARSE
    const int fine = i * step - pad + tap * dilation;
    return fine >= 0 && fine < fine_size ? fine : -1;
#else
    const int multiple = i + pad - tap * dilation;
    return multiple >= 0 && multiple % step == 0 && multiple / step < coarse_size ? multiple / step : -1;
#endif
}
#define PARTNER(i, tap, axis) \
    partner(i, tap, STEP_##axis, PAD_##axis, DILATION_##axis, FINE_##axis, COARSE_##axis)

#if !RESULT_IS_FILTER

#if RESULT_IS_COARSE
#define RESULT(size) COARSE_##size
#define SOURCE_CHANNELS FINE_CHANNELS
#define RESULT_CHANNEL_STRIDE B_STRIDE_1
#define SOURCE_CHANNEL_STRIDE B_STRIDE_2
#else
#define RESULT(size) FINE_##size
#define SOURCE_CHANNELS COARSE_CHANNELS
#define RESULT_CHANNEL_STRIDE B_STRIDE_2
#define SOURCE_CHANNEL_STRIDE B_STRIDE_1
#endif

// x or y from the other, a, and the filter, b. The block is images by channels, at one position.
KERNEL naive_images(global const STORED(A_TYPE) *a, global const STORED(B_TYPE) *b, EPILOGUE_PARAMETERS) {
    index_t rest = work_item();
    const int w = digit(&rest, RESULT(W));
    const index_t k = digit(&rest, CEIL_DIV(RESULT(CHANNELS), BLOCK)) * BLOCK;
    const int h = digit(&rest, RESULT(H)), d = digit(&rest, RESULT(D));
    const index_t n = digit(&rest, CEIL_DIV(BATCH, BLOCK)) * BLOCK, g = rest;
    if (g >= GROUPS) return;

    Block block = {0};
    for (int t = 0; t < TAPS_D; t++)
        for (int r = 0; r < TAPS_H; r++)
            for (int s = 0; s < TAPS_W; s++) {
                const int from_d = PARTNER(d, t, D), from_h = PARTNER(h, r, H), from_w = PARTNER(w, s, W);
                if (from_d < 0 || from_h < 0 || from_w < 0) continue;
                const index_t source = POSITION(A, g, n, 0, from_d, from_h, from_w);
                const index_t filter = POSITION(B, g, 0, 0, t, r, s) + k * RESULT_CHANNEL_STRIDE;
                for (index_t c = 0; c < SOURCE_CHANNELS; c++)
                    add_products(&block, a + source + c * A_STRIDE_2, A_STRIDE_1, BATCH - n,
                                 b + filter + c * SOURCE_CHANNEL_STRIDE, RESULT_CHANNEL_STRIDE, RESULT(CHANNELS) - k);
            }
    UNROLL for (int i = 0; i < BLOCK; i++)
        UNROLL for (int j = 0; j < BLOCK; j++)
            if (n + i < BATCH && k + j < RESULT(CHANNELS))
                store_one(EPILOGUE_ARGUMENTS, site_at(sizes, g, n + i, k + j, d, h, w), block.sum[i][j]);
}

#else

// The filter from the coarse tensor, a, and the fine one, b. A work-group owns one block of coarse by fine channels,
// at one tap. Its work-items take turns at the positions, and their sums are added in a fixed order.
KERNEL naive_filter(global const STORED(A_TYPE) *a, global const STORED(B_TYPE) *b, EPILOGUE_PARAMETERS) {
    index_t rest = get_group_id(0);
    const int s = digit(&rest, TAPS_W), r = digit(&rest, TAPS_H), t = digit(&rest, TAPS_D);
    const index_t c = digit(&rest, CEIL_DIV(FINE_CHANNELS, BLOCK)) * BLOCK;
    const index_t k = digit(&rest, CEIL_DIV(COARSE_CHANNELS, BLOCK)) * BLOCK, g = rest;
    const int member = get_local_id(0);

    Block block = {0};
    for (index_t position = member; position < BATCH * COARSE_D * COARSE_H * COARSE_W; position += GROUP_SIZE) {
        index_t n = position;
        const int w = digit(&n, COARSE_W), h = digit(&n, COARSE_H), d = digit(&n, COARSE_D);
        const int fine_d = PARTNER(d, t, D), fine_h = PARTNER(h, r, H), fine_w = PARTNER(w, s, W);
        if (fine_d >= 0 && fine_h >= 0 && fine_w >= 0)
            add_products(&block, a + POSITION(A, g, n, k, d, h, w), A_STRIDE_2, COARSE_CHANNELS - k,
                         b + POSITION(B, g, n, c, fine_d, fine_h, fine_w), B_STRIDE_2, FINE_CHANNELS - c);
    }

    local sum_t shares[GROUP_SIZE][BLOCK * BLOCK];
    UNROLL for (int i = 0; i < BLOCK * BLOCK; i++) shares[member][i] = block.sum[i / BLOCK][i % BLOCK];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = member; i < BLOCK * BLOCK; i += GROUP_SIZE) {
        Block total = {0};
        for (int other = 0; other < GROUP_SIZE; other++) accumulate(&total, 0, 0, shares[other][i]);
        if (k + i / BLOCK < COARSE_CHANNELS && c + i % BLOCK < FINE_CHANNELS)
            store_one(EPILOGUE_ARGUMENTS, site_at(sizes, g, k + i / BLOCK, c + i % BLOCK, t, r, s), total.sum[0][0]);
    }
}

#endif
