// Moving lines of vectors between a tensor and local memory, on a CPU. Where the tensor runs along the line instead of
// along the vectors, squares are turned in registers.
//
// Invariants
//   - Lanes past the last hold any value. A load may take them in, but never leaves the tensor's span.
#include "epilogue.h"

#define LANES OUT_LANES
#ifndef TERM_TYPE
#define TERM_TYPE sum_t
#endif

typedef TERM_TYPE term_t;  // int8 multiplies faster as float, and faster still IN_PAIRS of shorts
typedef VECTOR(TERM_TYPE, LANES) terms_t;

#if IN_PAIRS
#define half_of_4 2
#define half_of_8 4
#define half_of_16 8
#define HALF_OF_PAIRS(bytes) REINTERPRET(int, JOIN(half_of_, LANES))(CONVERT(short, LANES)(VLOAD(LANES, bytes)))
#define READ_TERMS(type, p) (terms_t)(HALF_OF_PAIRS(&(p)->first), HALF_OF_PAIRS(&((p) + LANES / 2)->first))

// In a form that compilers know for one instruction.
#define PRODUCTS(a, b) (CONVERT(int, LANES)(REINTERPRET(short, LANES)(a)) * CONVERT(int, LANES)(REINTERPRET(short, LANES)(b)))
INLINE terms_t add_products(terms_t a, terms_t b, terms_t sums) {
    const terms_t low = PRODUCTS(a.lo, b.lo), high = PRODUCTS(a.hi, b.hi);
    return sums + (terms_t)(low.even + low.odd, high.even + high.odd);
}
#else
#define READ_TERMS(type, p) READ(type, TERM_TYPE, LANES, p)
#define add_products fma
#endif

#define READ_CLOSE(type, p, step) ((step) == 1 ? READ_TERMS(type, p) : (terms_t)(READ_TERMS(type, p).even, READ_TERMS(type, (p) + LANES).even))

DEFINE_TRANSPOSE(turn_terms, terms_t, LANES)
DEFINE_TRANSPOSE(turn_sums, sums_t, LANES)

// `count` vectors `step` apart, the first at `start`. Each has `lanes` elements `lane_step` apart.
typedef struct { index_t start, step, lane_step; int count, lanes; } Line;

// Defines name(to, pitch, tensor, end, line), which puts the vectors `pitch` apart. They may overlap: each overwrites
// the spare lanes of the one before. `end` is that of the tensor's span.
#define DEFINE_LINE_LOAD(name, type)                                                                     \
    static terms_t name##_slowly(global const STORED(type) *first, index_t step, int count) {            \
        STORED(type) lanes[LANES] = {0};                                                                 \
        for (int i = 0; i < min(count, LANES); i++) lanes[i] = first[i * step];                          \
        return READ_TERMS(type, lanes);                                                                  \
    }                                                                                                    \
    INLINE terms_t name##_vector(global const STORED(type) *tensor, index_t end, index_t at, index_t step, int count) { \
        if (step == 1 && at + LANES <= end) return READ_TERMS(type, tensor + at);                        \
        return name##_slowly(tensor + at, step, count);                                                  \
    }                                                                                                    \
    INLINE void name(local term_t *to, int pitch, global const STORED(type) *tensor, index_t end, Line line) { \
        const int most = min(line.lanes, LANES) - 1;                                                     \
        for (int first = 0; first < line.count; first += LANES) {                                        \
            const index_t at = line.start + first * line.step;                                           \
            const bool is_close = line.step == 1 || line.step == 2;                                      \
            if (is_close && line.lane_step != 1 && at + max(most * line.lane_step, (index_t)0) + line.step * LANES <= end) { \
                terms_t square[LANES];                                                                   \
                EACH(i, LANES) square[i] = READ_CLOSE(type, tensor + at + min(i, most) * line.lane_step, line.step); \
                turn_terms(square);                                                                      \
                EACH(i, LANES) if (first + i < line.count) VSTORE(LANES, square[i], to + (first + i) * pitch); \
            } else {                                                                                     \
                for (int i = 0; i < min(line.count - first, LANES); i++)                                 \
                    VSTORE(LANES, name##_vector(tensor, end, at + i * line.step, line.lane_step, line.lanes), to + (first + i) * pitch); \
            }                                                                                            \
        }                                                                                                \
    }                                                                                                    \
    /* The same for any number of lanes, and between `before` and `after` vectors of 0. */               \
    INLINE void name##_row(local term_t *to, int pitch, global const STORED(type) *tensor, index_t end, Line line, int before, int after) { \
        for (int i = 0; i < before * pitch; i += LANES) VSTORE(LANES, (terms_t)0, to + i);               \
        to += before * pitch;                                                                            \
        if ((line.lane_step == 1 || line.lanes == 1) && line.step == pitch) {                            \
            for (int i = 0, count = (line.count - 1) * pitch + line.lanes; i < count && line.count; i += LANES) \
                VSTORE(LANES, name##_vector(tensor, end, line.start + i, 1, count - i), to + i);         \
        } else if (line.lane_step == 1) {                                                                \
            for (int i = 0; i < line.count; i++)                                                         \
                for (int lane = 0; lane < line.lanes; lane += LANES)                                     \
                    VSTORE(LANES, name##_vector(tensor, end, line.start + i * line.step + lane, 1, line.lanes - lane), to + i * pitch + lane); \
        } else {                                                                                         \
            for (int lane = 0; lane < line.lanes; lane += LANES)                                         \
                name(to + lane, pitch, tensor, end, (Line){line.start + lane * line.lane_step, line.step, line.lane_step, line.count, line.lanes - lane}); \
        }                                                                                                \
        for (int i = 0; i < after * pitch; i += LANES) VSTORE(LANES, (terms_t)0, to + line.count * pitch + i); \
    }

// Stages `columns` pixels from w on, of `lanes` channels each, from a row that has `width` of them. A row outside the
// tensor has none.
#define STAGE_ROW(load, name, to, pitch, tensor, row, w, columns, width, lanes)                          \
    do {                                                                                                 \
        const int before_ = clamp((int)-(w), 0, (int)(columns)), count_ = clamp((int)((width) - (w)), before_, (int)(columns)) - before_; \
        const Line line_ = {(row) + ((w) + before_) * STRIDE(name, 5), STRIDE(name, 5), STRIDE(name, 2), (width) ? count_ : 0, lanes}; \
        load##_row(to, pitch, tensor, name##_END, line_, before_, (columns) - before_ - line_.count);    \
    } while (0)

INLINE Site site_times(Site site, index_t factor) {
    return (Site){site.out * factor, site.scale * factor, site.bias * factor, site.residual * factor};
}

// Stores `count` groups of `lanes` sums, which lie `pitch` apart, from `site` on. Runs go along the lanes, or if `turns`
// along the line. The last run moves back to be whole, and so repeats some results.
INLINE void store_line(local const sum_t *from, int pitch, int count, int lanes, bool turns, Site site, Site step, Site lane_step,
                       EPILOGUE_PARAMETERS) {
    for (int next = 0; next < count; next += turns ? LANES : 1) {
        const int i = turns ? max(min(next, count - LANES), 0) : next;
        for (int next_lane = 0; next_lane < lanes; next_lane += LANES) {
            const int lane = turns ? next_lane : max(min(next_lane, lanes - LANES), 0);
            const Site first = site_add(site, site_add(site_times(step, i), site_times(lane_step, lane)));
            if (turns) {
                sums_t square[LANES];
                EACH(j, LANES) square[j] = VLOAD(LANES, from + min(i + j, count - 1) * pitch + lane);
                turn_sums(square);
                ROLLED for (int j = 0; j < min(lanes - lane, LANES); j++)
                    store_result(EPILOGUE_ARGUMENTS, site_add(first, site_times(lane_step, j)), step, count, square[j]);
            } else {
                store_result(EPILOGUE_ARGUMENTS, first, lane_step, lanes, VLOAD(LANES, from + i * pitch + lane));
            }
        }
    }
}
