// Depthwise convolution with the channels last: vectors of OUT_LANES channels, straight from global memory.
//
// Tile   ITEM_W pixels of one row. The columns that they meet in a row of the image are loaded once, and serve
//        TAP_BLOCK taps. The rows that neighbouring work-items share come from the cache.
// Order  ACROSS neighbouring work-items take neighbouring vectors of channels. On a CPU one work-item takes VECTORS.
//
// Invariants
//   - The last vector of channels moves back to end at G, so it may repeat some results, with the same values.
#include "windows.h"

#define LANES OUT_LANES
#define SKIPS_ROWS (!LOADS_ALIGNED || R > 3 || T > 1)  // else a GPU gains more by loading all rows at once
#define NEXT_CHANNEL site_at(sizes, 1, 0, 0, 0, 0, 0)
#define COLUMNS ((ITEM_W - 1) * STEP_W + SPAN_W)

typedef VECTOR(STORED(OPERAND_TYPE), LANES) run_t;

// `count` runs of a row that has `width` of them, from `first` on, and 0 outside it. All are loaded before the first
// is widened, so that their waits overlap. Those that are not used compile to nothing.
#define LOAD_ROW(name, count, row, stride, first, width)                                                 \
    run_t name##_bits[count];                                                                            \
    sums_t name[count];                                                                                  \
    UNROLL for (int i_ = 0; i_ < (count); i_++) {                                                        \
        global const operand_t *at = (row) + ((first) + i_) * (stride);                                  \
        name##_bits[i_] = 0;                                                                             \
        if (is_inner || within((first) + i_, width)) name##_bits[i_] = LOADS_ALIGNED ? LOAD_ALIGNED(OPERAND_TYPE, LANES, at) : VLOAD(LANES, at); \
    }                                                                                                    \
    UNROLL for (int i_ = 0; i_ < (count); i_++) name[i_] = WIDEN(OPERAND_TYPE, sum_t, LANES, name##_bits[i_])

// The columns for the pixels from q on, and the taps from `first_tap` on.
#define LOAD_COLUMNS(name, row, q, first_tap, width) \
    LOAD_ROW(name, COLUMNS, row, IMAGE_STRIDE_5, (q) * STEP_W + CORNER_W + (first_tap) / SKIP_W * TAP_STEP(W), width)

// A CPU has a second copy of a tile's code, with no tests, for where the pixels from q on are far from a row's ends.
#if LOADS_ALIGNED || S > TAP_BLOCK
#define INNER_OR_NOT(q) const bool is_inner = false;
#else
#define IS_INNER(q) (q * STEP_W + CORNER_W >= 0 && q * STEP_W + CORNER_W + COLUMNS <= W && q + ITEM_W + (PHASES_W > 1) <= Q)
#define INNER_OR_NOT(q) EACH(is_inner, 2) if (is_inner == IS_INNER(q))
#endif

#define EACH_TAP(s, first_tap) \
    UNROLL for (int s = 0; s < TAP_BLOCK; s++) if (S % TAP_BLOCK == 0 || first_tap + s < S)

#if !RESULT_IS_WEIGHTS

#define FURTHEST(window) (BACKWARD ? 0 : window.taps - 1)  // the tap that reaches furthest into the image

DEFINE_GATHER(gather_weights, WEIGHTS_TYPE, sum_t, LANES)

INLINE sums_t load_weights(global const STORED(WEIGHTS_TYPE) *first, const Sizes sizes) {
    if (!WEIGHTS_ALIGNED) return gather_weights(first, WEIGHTS_STRIDE_0, LANES);
    return WIDEN(WEIGHTS_TYPE, sum_t, LANES, LOAD_ALIGNED(WEIGHTS_TYPE, LANES, first));
}

INLINE void compute_tile(global const operand_t *image, global const STORED(WEIGHTS_TYPE) *weights, index_t g, index_t n,
                         int d, int h, int q, bool is_inner, EPILOGUE_PARAMETERS) {
    const Window deep = WINDOW(D, T, d % PHASES_D), high = WINDOW(H, R, h % PHASES_H);
    sums_t sums[ITEM_W * PHASES_W];
    UNROLL for (int i = 0; i < ITEM_W * PHASES_W; i++) sums[i] = 0;
    for (int t = 0; t < deep.taps; t++)
        ROW_LOOP for (int r = 0; r < high.taps; r++) {
            const int from_d = d / PHASES_D * STEP_D + deep.shift + t * TAP_STEP(D);
            const int from_h = h / PHASES_H * STEP_H + high.shift + r * TAP_STEP(H);
            const bool inside = within(from_d, D) && within(from_h, H);
            if (!inside && SKIPS_ROWS) continue;
            for (int first_tap = 0; first_tap < S; first_tap += TAP_BLOCK) {
                LOAD_COLUMNS(columns, image + POSITION(IMAGE, g, n, 0, from_d, from_h, 0), q, first_tap, inside ? W : 0);
                if (PREFETCHES && t == FURTHEST(deep) && r == FURTHEST(high))  // the rows that the next work-item adds
                    EACH(j, STEP_H) EACH(i, ITEM_W * STEP_W) PREFETCH(image + POSITION(IMAGE, g, n, 0, from_d, from_h + 1 + j, q * STEP_W + i));
                const index_t row = POSITION(WEIGHTS, g, 0, 0, deep.first_tap + t * SKIP_D, high.first_tap + r * SKIP_H, first_tap);
                EACH_TAP(s, first_tap) {
                    const sums_t weight = load_weights(weights + row + s * WEIGHTS_STRIDE_5, sizes);
                    UNROLL for (int i = 0; i < ITEM_W; i++) {
                        sums_t *sum = &sums[i * PHASES_W + PHASE_OF(W, s)];
                        *sum = MULTIPLY_ADD(columns[i * STEP_W + REACH_OF(W, s)], weight, *sum);
                    }
                }
            }
        }
#if PREFETCHES
    EACH(i, ITEM_W * PHASES_W) PREFETCH(out + POSITION(OUT, g, n, 0, d, h + 1, q * PHASES_W + i));
#endif
    const Channels channels = channels_at(EPILOGUE_ARGUMENTS, site_at(sizes, g, 0, 0, 0, 0, 0), NEXT_CHANNEL, LANES);
    UNROLL for (int i = 0; i < ITEM_W * PHASES_W; i++)
        if (is_inner || q * PHASES_W + i < RESULT_W)
            store_with(EPILOGUE_ARGUMENTS, channels, site_at(sizes, g, n, 0, d, h, q * PHASES_W + i), NEXT_CHANNEL, LANES, sums[i]);
}

// A work-item takes SEGMENT pixels of one row of the result.
KERNEL depthwise(global const operand_t *restrict image, global const STORED(WEIGHTS_TYPE) *restrict weights, EPILOGUE_PARAMETERS) {
    index_t rest = work_item();
    const index_t member = digit(&rest, ACROSS);
    const int h = digit(&rest, RESULT_H), first_q = digit(&rest, CEIL_DIV(Q, SEGMENT)) * SEGMENT;
    const index_t first_g = (digit(&rest, CHANNEL_BLOCKS) * ACROSS + member) * VECTORS * LANES;
    const int d = digit(&rest, RESULT_D);
    if (rest >= N) return;
    for (int q = first_q; q < first_q + SEGMENT && q < Q; q += ITEM_W) {
        INNER_OR_NOT(q) for (index_t g = first_g; g < first_g + VECTORS * LANES && g < G; g += LANES)
            compute_tile(image, weights, min(g, G - LANES), rest, d, h, q, is_inner, EPILOGUE_ARGUMENTS);
    }
}

#else

// A work-item sums ROW_BLOCK rows of one block of taps over one split: SPLIT_TILES tiles, taken down the image first.
KERNEL depthwise(global const operand_t *restrict image, global const operand_t *restrict features, EPILOGUE_PARAMETERS) {
    index_t rest = work_item();
    const index_t member = digit(&rest, ACROSS);
    const int first_r = digit(&rest, R / ROW_BLOCK) * ROW_BLOCK;
    const int first_tap = digit(&rest, CEIL_DIV(S, TAP_BLOCK)) * TAP_BLOCK, t = digit(&rest, T);
    const index_t first_g = (digit(&rest, CHANNEL_BLOCKS) * ACROSS + member) * LANES, g = min(first_g, G - LANES), split = rest;
    if (split >= SPLITS || first_g >= G) return;

    index_t n = split * SPLIT_TILES;
    int p = digit(&n, P), q = digit(&n, CEIL_DIV(Q, ITEM_W)) * ITEM_W, o = digit(&n, O);
    sums_t sums[ROW_BLOCK][TAP_BLOCK];
    EACH(r, ROW_BLOCK) EACH(s, TAP_BLOCK) sums[r][s] = 0;
    for (index_t tile = 0; tile < SPLIT_TILES && n < N; tile++) {
        const int d = o * STEP_D - PAD_D + t * DILATION_D, first_h = p * STEP_H - PAD_H + first_r * DILATION_H;
        INNER_OR_NOT(q) {
            LOAD_ROW(gradients, ITEM_W, features + POSITION(FEATURES, g, n, 0, o, p, 0), FEATURES_STRIDE_5, q, Q);
            EACH(r, ROW_BLOCK) {
                const int h = first_h + r * DILATION_H;
                if (!within(d, D) || !within(h, H)) continue;
                LOAD_COLUMNS(columns, image + POSITION(IMAGE, g, n, 0, d, h, 0), q, first_tap, W);
                EACH(i, ITEM_W) EACH(s, TAP_BLOCK)
                    sums[r][s] = MULTIPLY_ADD(columns[i * STEP_W + REACH_OF(W, s)], gradients[i], sums[r][s]);
            }
        }
        if (++p == P) p = 0, q += ITEM_W;
        if (q >= Q) q = 0, o++;
        if (o == O) o = 0, n++;
    }
    STORE_LOOP for (int r = 0; r < ROW_BLOCK; r++)
        STORE_LOOP for (int s = 0; s < TAP_BLOCK; s++) {
            Site site = site_at(sizes, g, 0, 0, t, first_r + r, first_tap + s);
            site.out += split * SPLIT_STRIDE;
            if (first_tap + s < S) store_result(EPILOGUE_ARGUMENTS, site, NEXT_CHANNEL, LANES, sums[r][s]);
        }
}

#endif
