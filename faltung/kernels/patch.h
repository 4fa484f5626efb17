// Patches: planes of a tensor in local memory, widened, with 0 outside its borders, for kernels that slide along rows.
//
// A row's columns are sorted by their remainder by `step`, each remainder `phase_pitch` long, so that the columns which
// one tap meets are adjacent. A work-item uses ITEM_W of them at a time, as one vector.
#include "windows.h"

typedef VECTOR(sum_t, ITEM_W) pixels_t;

// All but the position is known at compile time. Runs of `lanes` elements are aligned in the tensor.
typedef struct { int groups, channels, rows, columns, step, phase_pitch, row_pitch, plane_pitch, lanes; bool channels_last; } Shape;
typedef struct { index_t g, n, c; int d, h, w; } Corner;
typedef struct { global const operand_t *data; index_t start, g, c, h, w, groups, channels, lowest, end; int height, width; } Source;

#define SHAPE(name) ((Shape){TILE_G, name##_CHANNELS, name##_ROWS, name##_COLUMNS, name##_STEP, name##_PHASE_PITCH, \
                             name##_ROW_PITCH, name##_PLANE_PITCH, name##_LANES, name##_CHANNELS_LAST})
#define SOURCE(name, pointer, at, channels, height, width)                                               \
    ((Source){pointer, POSITION(name, at.g, at.n, at.c, at.d, 0, 0), STRIDE(name, 0), STRIDE(name, 2), STRIDE(name, 4), \
              STRIDE(name, 5), G - at.g, (channels) - at.c, name##_LOWEST, name##_END, height, width})

#if GROUP_SIZE > 1
#define SYNCHRONISE() barrier(CLK_LOCAL_MEM_FENCE)
#else
#define SYNCHRONISE()
#endif

INLINE uint place_in_patch(Shape shape, uint plane, uint row, uint column) {
    return plane * shape.plane_pitch + row * shape.row_pitch + column % shape.step * shape.phase_pitch + column / shape.step;
}

#define READ_RUN(n) if (shape.lanes == n) VSTORE(n, WIDEN(OPERAND_TYPE, sum_t, n, RUN_AT(n, first)), values)
#if IS_CPU
#define RUN_AT(n, first) VLOAD(n, first)
#else
#define RUN_AT(n, first) LOAD_ALIGNED(OPERAND_TYPE, n, first)
#endif

// Neighbouring work-items take neighbouring runs. With the channels last, those are two runs of each pixel, which fill
// a sector of memory and meet few banks twice.
INLINE void stage_runs(local sum_t *patch, Shape shape, Source source, Corner at) {
    const uint planes = shape.groups * shape.channels;
    const uint runs = shape.channels_last ? planes / shape.lanes : shape.columns / shape.lanes;
    const uint near = IS_CPU || runs < 4 ? runs : 2 - runs % 2, count = planes * shape.rows * shape.columns / shape.lanes;
    _Pragma("unroll 4") for (uint i = get_local_id(0); i < count; i += GROUP_SIZE) {
        const uint line = shape.channels_last ? i / near / shape.columns : i / runs, row = line % shape.rows;
        const uint column = shape.channels_last ? i / near % shape.columns : i % runs * shape.lanes;
        const uint plane = shape.channels_last ? (line / shape.rows * near + i % near) * shape.lanes : line / shape.rows;
        const index_t g = plane / shape.channels, c = plane % shape.channels;
        const int h = at.h + (int)row, w = at.w + (int)column;
        const bool inside = g < source.groups && c < source.channels && within(h, source.height) && within(w, source.width);
        global const operand_t *first = source.data + (inside ? source.start + g * source.g + c * source.c + h * source.h + w * source.w : STAND_IN(source.lowest));
        sum_t values[8];
        READ_RUN(1); READ_RUN(2); READ_RUN(4); READ_RUN(8);
        UNROLL for (int j = 0; j < shape.lanes; j++) values[j] = inside ? values[j] : 0;
        local sum_t *to = patch + place_in_patch(shape, plane, row, column);
        if (!shape.channels_last && shape.step == 1 && shape.lanes == 4) ALIGNED(local, sum_t, 4, to) = vload4(0, values);
        else if (!shape.channels_last && shape.step == 1 && shape.lanes == 2) ALIGNED(local, sum_t, 2, to) = vload2(0, values);
        else UNROLL for (int j = 0; j < shape.lanes; j++)
            patch[shape.channels_last ? place_in_patch(shape, plane + j, row, column) : place_in_patch(shape, plane, row, column + j)] = values[j];
    }
}

#if IS_CPU

// ITEM_W adjacent columns from w on. The load may take in elements that are masked off, but stays in the tensor's span.
INLINE pixels_t read_columns(Source source, index_t row, int w) {
    if (row + w >= source.lowest && row + w + ITEM_W <= source.end)
        return MASKED(ITEM_W, REINTERPRET(uint, ITEM_W)(w + LANE_NUMBERS(ITEM_W)) < (uint)source.width,
                      READ(OPERAND_TYPE, sum_t, ITEM_W, source.data + row + w));
    operand_t lanes[ITEM_W];
    for (int i = 0; i < ITEM_W; i++) lanes[i] = within(w + i, source.width) ? source.data[row + w + i] : 0;
    return READ(OPERAND_TYPE, sum_t, ITEM_W, lanes);
}

INLINE void stage_rows(local sum_t *patch, Shape shape, Source source, Corner at) {
    for (int plane = 0; plane < shape.groups * shape.channels; plane++)
        for (int row = 0; row < shape.rows; row++) {
            const index_t g = plane / shape.channels, c = plane % shape.channels;
            const bool inside = g < source.groups && c < source.channels && within(at.h + row, source.height);
            const index_t start = source.start + g * source.g + c * source.c + (at.h + row) * source.h;
            for (int column = 0; column < shape.columns; column += shape.step * ITEM_W) {
                local sum_t *to = patch + place_in_patch(shape, plane, row, column);
                const pixels_t left = inside ? read_columns(source, start, at.w + column) : 0;
                const pixels_t right = inside && shape.step == 2 ? read_columns(source, start, at.w + column + ITEM_W) : 0;
                ALIGNED(local, sum_t, ITEM_W, to) = shape.step == 2 ? (pixels_t)(left.even, right.even) : left;
                if (shape.step == 2) ALIGNED(local, sum_t, ITEM_W, to + shape.phase_pitch) = (pixels_t)(left.odd, right.odd);
            }
        }
}

DEFINE_TRANSPOSE(turn_pixels, pixels_t, ITEM_W)

// For adjacent channels, of which the tensor has whole vectors.
INLINE void stage_squares(local sum_t *patch, Shape shape, Source source, Corner at) {
    for (int plane = 0; plane < shape.groups * shape.channels; plane += ITEM_W)
        for (int row = 0; row < shape.rows; row++)
            for (int column = 0; column < shape.columns; column += ITEM_W) {
                const index_t g = plane / shape.channels, c = plane % shape.channels;
                const bool inside = g < source.groups && c < source.channels && within(at.h + row, source.height);
                global const operand_t *first = source.data + (source.start + g * source.g + c + (at.h + row) * source.h);
                pixels_t square[ITEM_W];
                EACH(i, ITEM_W) square[i] = inside && within(at.w + column + i, source.width) ? READ(OPERAND_TYPE, sum_t, ITEM_W, first + (at.w + column + i) * source.w) : 0;
                turn_pixels(square);
                EACH(i, ITEM_W) ALIGNED(local, sum_t, ITEM_W, patch + place_in_patch(shape, plane + i, row, column)) = square[i];
            }
}

INLINE void stage(local sum_t *patch, Shape shape, Source source, Corner at) {
    if (source.w == 1 && shape.step <= 2 && !shape.channels_last) stage_rows(patch, shape, source, at);
    else if (source.c == 1 && shape.step == 1 && shape.channels % ITEM_W == 0 && source.channels % ITEM_W == 0) stage_squares(patch, shape, source, at);
    else stage_runs(patch, shape, source, at);
}

// A CPU loads vectors at any alignment, so it uses local memory as it is.
#define HOLD(name, from, count) local const sum_t *name = from
#define HOLD_ROW(name, from) HOLD(name, from, 0)
#define HELD_PITCH IMAGE_PHASE_PITCH

#else

#define stage stage_runs

// A GPU copies aligned vectors into registers first.
#define HOLD(name, from, count)                                                                          \
    sum_t name[CEIL_DIV(count, 4) * 4];                                                                  \
    UNROLL for (int i_ = 0; i_ < (count); i_ += 4) vstore4(ALIGNED(local const, sum_t, 4, (from) + i_), 0, name + i_)
#define HELD_PITCH (CEIL_DIV(ITEM_W + (SPAN_W - 1) / STEP_W, 4) * 4)
#define HOLD_ROW(name, from)                                                                             \
    sum_t name[STEP_W * HELD_PITCH];                                                                     \
    UNROLL for (int i_ = 0; i_ < STEP_W * HELD_PITCH; i_ += 4)                                           \
        vstore4(ALIGNED(local const, sum_t, 4, (from) + i_ / HELD_PITCH * IMAGE_PHASE_PITCH + i_ % HELD_PITCH), 0, name + i_)

#endif

// The pixels of a held row of the image that tap s meets.
#define UNDER_TAP(row, s) VLOAD(ITEM_W, row + REACH_OF(W, s) % STEP_W * HELD_PITCH + REACH_OF(W, s) / STEP_W)

// A work-group's items are shared out among its work-items: one each on a GPU, and all to one on a CPU.
#define TURNS CEIL_DIV(ITEMS, GROUP_SIZE)
#define EACH_TURN(turn, item) \
    for (uint turn = 0, item = get_local_id(0); turn < TURNS && item < ITEMS; turn++, item += GROUP_SIZE)
