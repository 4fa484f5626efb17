// Depthwise convolution with a small filter, on a GPU. The whole filter stays in registers.
//
// Tile   A work-item owns OUT_LANES channels of a strip: ITEM_W pixels wide, and SEGMENT high. ACROSS neighbours take
//        neighbouring channels and form a worker. Each of a work-group's WORKERS takes every ALL_WORKERS-th strip.
//        With the channels first, ALONG_ROWS, neighbours are the workers instead.
// Flow   A step takes the next STEP_H rows of the image, which were requested AHEAD steps before. They meet LAGS rows of
//        pixels, the newest first. Forward, the oldest of those is then complete.
#include "windows.h"

#define LANES OUT_LANES
#define COLUMNS ((ITEM_W - 1) * STEP_W + SPAN_W)
#define LAGS ((SPAN_H - 1) / STEP_H + 1)
#define ROWS_AHEAD 3  // beyond a request, which IN_WORDS asks the cache for, since its steps are short
#define PLANES CEIL_DIV(T, SKIP_D)  // the most taps in depth that reach one phase
#define STRIPS (N * (RESULT_IS_WEIGHTS ? O : RESULT_D) * CEIL_DIV(P, SEGMENT) * CEIL_DIV(Q, ITEM_W))

typedef RUN_TYPE run_t;  // whole words, since a compiler takes narrow elements apart at once, and so waits for them
typedef struct { index_t g, n; int d, p, q, rows; Window deep; } Strip;
typedef struct { run_t image[PLANES][STEP_H][COLUMNS], features[ITEM_W]; } Request;

// A work-item's place among its worker's channels, and that worker. Spare ones have none of either.
#define PLACE_OF(member, worker) (ALONG_ROWS ? (member) * WORKERS + (worker) : (worker) * ACROSS + (member))
#define OWN_MEMBER ((int)(ALONG_ROWS ? get_local_id(0) / WORKERS : get_local_id(0) % ACROSS))
#define OWN_WORKER ((int)(ALONG_ROWS ? get_local_id(0) % WORKERS : get_local_id(0) / ACROSS))
#define IS_SPARE (get_local_id(0) >= ACROSS * WORKERS)

INLINE Strip strip_at(index_t g, index_t number, const Sizes sizes) {
    const int q = digit(&number, CEIL_DIV(Q, ITEM_W)) * ITEM_W, p = digit(&number, CEIL_DIV(P, SEGMENT)) * SEGMENT;
    const int d = digit(&number, RESULT_IS_WEIGHTS ? O : RESULT_D);
    return (Strip){g, number, d, p, q, min((int)P - p, (int)SEGMENT), WINDOW(D, T, d % PHASES_D)};
}

INLINE run_t run_if(bool inside, global const operand_t *row, index_t distance) {
    run_t run = 0;
    if (inside) run = *(global const run_t *)(row + distance);
    return run;
}

// Elements that no tap meets compile to nothing.
INLINE void request(Request *request, Strip strip, int step, global const operand_t *image, global const operand_t *features,
                    const Sizes sizes) {
    const int w = strip.q * STEP_W + CORNER_W;
    EACH(t, PLANES) EACH(j, STEP_H) {
        const int d = strip.d / PHASES_D * STEP_D + strip.deep.shift + t * TAP_STEP(D), h = (strip.p + step) * STEP_H + CORNER_H + j;
        const bool inside = step < strip.rows + LAGS - 1 && t < strip.deep.taps && within(d, D) && within(h, H);
        global const operand_t *row = image + POSITION(IMAGE, strip.g, strip.n, 0, d, h, w);
        EACH(i, COLUMNS) request->image[t][j][i] = run_if(inside & within(w + i, W), row, i * IMAGE_STRIDE_5);
        EACH(i, IN_WORDS ? ITEM_W * STEP_W : 0)
            if (inside & (h + ROWS_AHEAD < H) & within(w + i - CORNER_W, W))
                PREFETCH(row + ROWS_AHEAD * IMAGE_STRIDE_4 + (i - CORNER_W) * IMAGE_STRIDE_5);
    }
#if RESULT_IS_WEIGHTS
    global const operand_t *row = features + POSITION(FEATURES, strip.g, strip.n, 0, strip.d, strip.p + step, strip.q);
    EACH(i, ITEM_W) request->features[i] = run_if((step < strip.rows) & (strip.q + i < Q), row, i * FEATURES_STRIDE_5);
#endif
}

// Runs the statement that follows for each step, with what was requested for it in ARRIVED.
#define EACH_STEP(step, strip, image, features)                                                          \
    Request ring[AHEAD];                                                                                 \
    EACH(slot, AHEAD) request(ring + slot, strip, slot, image, features, sizes);                         \
    ROLLED for (int round = 0; round < strip.rows + LAGS - 1; round += AHEAD)                            \
        UNROLL for (int slot = 0, step = round; slot < AHEAD; request(ring + slot++, strip, AHEAD + step++, image, features, sizes))
#define ARRIVED (ring + slot)

#define EACH_PRODUCT(t, r, s, i) EACH(t, PLANES) EACH(r, R) EACH(s, S) EACH(i, ITEM_W)
#define LAG_OF(r) (REACH_OF(H, r) / STEP_H)
#define WIDENED(run) WIDEN(OPERAND_TYPE, sum_t, LANES, REINTERPRET(STORED(OPERAND_TYPE), LANES)(run))
#define UNDER(arrived, t, r, s, i) WIDENED((arrived)->image[t][REACH_OF(H, r) % STEP_H][i * STEP_W + REACH_OF(W, s)])
#define NEXT_CHANNEL site_at(sizes, 1, 0, 0, 0, 0, 0)

#if !RESULT_IS_WEIGHTS

// What a work-item holds starts as 0. Each step leaves the sums of a row in `complete`.
#if IN_WORDS
// int8 on NVIDIA's GPUs. The last rows of each column and channel share WORDS words, and one instruction takes four taps.
#define WORDS CEIL_DIV(LAGS * STEP_H, 4)
#define BYTE_OF(r) (REACH_OF(H, r) + 4 * WORDS - LAGS * STEP_H)

typedef struct {
    uint taps[PLANES][PHASES_H][S][LANES][WORDS], columns[PLANES][COLUMNS][LANES][WORDS];
    sums_t complete[PHASES_H][ITEM_W * PHASES_W];
} Held;

INLINE void hold_tap(Held *held, int t, int r, int s, local const sum_t *tap) {
    EACH(c, LANES) held->taps[t][PHASE_OF(H, r)][s][c][BYTE_OF(r) / 4] |= (uint)(uchar)tap[c] << BYTE_OF(r) % 4 * 8;
}

INLINE bool has_taps(int phase, int word) {
    bool found = false;
    EACH(r, R) found |= PHASE_OF(H, r) == phase && BYTE_OF(r) / 4 == word;
    return found;
}

// The first byte leaves, and channel c of the run joins as the last.
INLINE void shift_in(uint words[WORDS], run_t run, int c) {
#if LANES == 8
    const uint channels = c < 4 ? run.lo : run.hi;
#else
    const uint channels = run;
#endif
    EACH(k, WORDS) {
        const bool is_last = k == WORDS - 1;
        asm("prmt.b32 %0, %0, %1, %2;" : "+r"(words[k]) : "r"(is_last ? channels : words[k + 1]), "r"(0x4321 + (is_last ? c % 4 << 12 : 0)));
    }
}

INLINE void take_step(Held *held, const Request *arrived) {
    EACH(t, PLANES) EACH(j, STEP_H) EACH(i, COLUMNS) EACH(c, LANES) shift_in(held->columns[t][i][c], arrived->image[t][j][i], c);
    int sums[PHASES_H][ITEM_W * PHASES_W][LANES] = {0};
    EACH(j, PHASES_H) EACH(k, WORDS) if (has_taps(j, k))
        EACH(t, PLANES) EACH(s, S) EACH(i, ITEM_W) EACH(c, LANES)
            asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sums[j][i * PHASES_W + PHASE_OF(W, s)][c])
                : "r"(held->columns[t][i * STEP_W + REACH_OF(W, s)][c][k]), "r"(held->taps[t][j][s][c][k]));
    EACH(j, PHASES_H) EACH(i, ITEM_W * PHASES_W) held->complete[j][i] = VLOAD(LANES, sums[j][i]);
}
#else
typedef struct { sums_t taps[PLANES][R][S], sums[LAGS][PHASES_H][ITEM_W * PHASES_W], complete[PHASES_H][ITEM_W * PHASES_W]; } Held;

INLINE void hold_tap(Held *held, int t, int r, int s, local const sum_t *tap) { held->taps[t][r][s] = ALIGNED(local const, sum_t, LANES, tap); }

INLINE void take_step(Held *held, const Request *arrived) {
    UNROLL for (int lag = LAGS - 1; lag >= 0; lag--)
        EACH(j, PHASES_H) EACH(i, ITEM_W * PHASES_W) held->sums[lag][j][i] = lag ? held->sums[lag - 1][j][i] : 0;
    EACH_PRODUCT(t, r, s, i) {
        sums_t *sum = &held->sums[LAG_OF(r)][PHASE_OF(H, r)][i * PHASES_W + PHASE_OF(W, s)];
        *sum = MULTIPLY_ADD(UNDER(arrived, t, r, s, i), held->taps[t][r][s], *sum);
    }
    EACH(j, PHASES_H) EACH(i, ITEM_W * PHASES_W) held->complete[j][i] = held->sums[LAGS - 1][j][i];
}
#endif

KERNEL depthwise_strips(global const operand_t *restrict image, global const operand_t *restrict weights, EPILOGUE_PARAMETERS) {
    local sum_t filters[T * R * S][ACROSS * LANES] __attribute__((aligned(32)));
    index_t rest = get_group_id(0);
    const index_t first_g = digit(&rest, CEIL_DIV(G, ACROSS * LANES)) * ACROSS * LANES;
    _Pragma("unroll 8") for (uint i = get_local_id(0); i < T * R * S * ACROSS * LANES; i += GROUP_SIZE) {
        const int tap = i % (T * R * S), channel = i / (T * R * S);
        const index_t position = POSITION(WEIGHTS, min(first_g + channel, G - 1), 0, 0, tap / (R * S), tap / S % R, tap % S);
        filters[tap][channel] = READ(OPERAND_TYPE, sum_t, 1, weights + position);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int channel = OWN_MEMBER * LANES;
    if (first_g + channel >= G || IS_SPARE) return;
    const Channels channels = channels_at(EPILOGUE_ARGUMENTS, site_at(sizes, first_g + channel, 0, 0, 0, 0, 0), NEXT_CHANNEL, LANES);
    ROLLED for (index_t number = rest * WORKERS + OWN_WORKER; number < STRIPS; number += ALL_WORKERS) {
        const Strip strip = strip_at(first_g + channel, number, sizes);
        Held held = {0};
        EACH(t, PLANES) EACH(r, R) EACH(s, S)
            hold_tap(&held, t, r, s, &filters[(min(strip.deep.first_tap + t * SKIP_D, T - 1) * R + r) * S + s][channel]);
        EACH_STEP(step, strip, image, image) {
            take_step(&held, ARRIVED);
            const int h = (strip.p + step - (LAGS - 1)) * PHASES_H, w = strip.q * PHASES_W;
            EACH(j, PHASES_H) EACH(i, ITEM_W * PHASES_W)
                if (within(step - (LAGS - 1), strip.rows) & (h + j < RESULT_H) & (w + i < RESULT_W))
                    store_with(EPILOGUE_ARGUMENTS, channels, site_at(sizes, strip.g, strip.n, 0, strip.d, h + j, w + i), NEXT_CHANNEL, LANES,
                               held.complete[j][i]);
        }
    }
}

#else

// Each work-group writes one split, for which its workers' sums are added in a fixed order.
KERNEL depthwise_strips(global const operand_t *restrict image, global const operand_t *restrict features, EPILOGUE_PARAMETERS) {
    local sums_t shares[S][GROUP_SIZE];
    index_t split = get_group_id(0);
    const index_t first_g = digit(&split, CEIL_DIV(G, ACROSS * LANES)) * ACROSS * LANES;
    const index_t g = first_g + OWN_MEMBER * LANES;
    sums_t sums[T][R][S] = {0};
    ROLLED for (index_t number = split * WORKERS + OWN_WORKER; number < (g < G && !IS_SPARE ? STRIPS : 0); number += ALL_WORKERS) {
        const Strip strip = strip_at(g, number, sizes);
        sums_t gradients[LAGS][ITEM_W] = {0};
        EACH_STEP(step, strip, image, features) {
            UNROLL for (int lag = LAGS - 1; lag >= 0; lag--)
                EACH(i, ITEM_W) gradients[lag][i] = lag ? gradients[lag - 1][i] : WIDENED(ARRIVED->features[i]);
            EACH_PRODUCT(t, r, s, i) sums[t][r][s] = MULTIPLY_ADD(UNDER(ARRIVED, t, r, s, i), gradients[LAG_OF(r)][i], sums[t][r][s]);
        }
    }
    EACH(t, T) EACH(r, R) {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(s, S) shares[s][get_local_id(0)] = sums[t][r][s];
        barrier(CLK_LOCAL_MEM_FENCE);
        ROLLED for (int i = get_local_id(0); i < S * ACROSS; i += GROUP_SIZE) {
            sums_t total = 0;
            for (int other = 0; other < WORKERS; other++) total += shares[i / ACROSS][PLACE_OF(i % ACROSS, other)];
            Site site = site_at(sizes, first_g + i % ACROSS * LANES, 0, 0, t, r, i / ACROSS);
            site.out += split * SPLIT_STRIDE;
            if (first_g + i % ACROSS * LANES < G) store_result(EPILOGUE_ARGUMENTS, site, NEXT_CHANNEL, LANES, total);
        }
    }
}

#endif
