// Patches of a 16-bit tensor in local memory, for tensor cores, and filling them. A team of TEAM_SIZE work-items does that.
//
// Patch   Pixels hold TILE_G groups of padded channels, in chunks of 8, whatever the tensor's layout, and are 0 outside
//         its borders.
// Banks   The same chunk in eight rows, `step` apart, meets every bank once. Either each such row starts 16 bytes later,
//         or chunks are `swizzled` within lines of 128 bytes. Only that lets a copy fetch each sector once. With
//         `in_bands`, the same line of eight rows is adjacent too, as wgmma wants it.
#include "warps.h"

// All are known at compile time, and pitches are in bytes. `copied` channels or `vector` pixels are aligned in the tensor,
// and the first column is `lead` pixels into such a vector.
typedef struct {
    uint channels, padded, depth, rows, columns, step, pixel_pitch, row_pitch, plane_pitch, copied, vector, lead, down;
    bool channels_last, swizzled, in_bands;
} Shape;
typedef struct { index_t g, n; int d, h, w; } Corner;
typedef struct { global const ushort *corner; index_t g, c, d, h, w, groups; int channels, depth, height, width; } Source;

#define SHAPE(name)                                                                                      \
    ((Shape){name##_CHANNELS, name##_PADDED, name##_DEPTH, name##_ROWS, name##_COLUMNS, name##_STEP, name##_PIXEL_PITCH, \
             name##_ROW_PITCH, name##_PLANE_PITCH, name##_COPIED, name##_VECTOR, name##_LEAD, name##_DOWN,  \
             name##_CHANNELS_LAST, name##_SWIZZLED, name##_IN_BANDS})
#define SOURCE(name, pointer, at, first, channels, depth, height, width)                                 \
    ((Source){pointer + POSITION(name, at.g, at.n, first, at.d, at.h, at.w), STRIDE(name, 0), STRIDE(name, 2), STRIDE(name, 3), \
              STRIDE(name, 4), STRIDE(name, 5), G - at.g, channels, depth, height, width})

INLINE uint member_of_team(void) { return (uint)get_local_id(0) % TEAM_SIZE; }

INLINE uint unswizzled_byte(Shape shape, uint d, uint h, uint w, uint channel) {
    const uint in_row = w * shape.pixel_pitch + 2 * channel;
    if (shape.in_bands) return d * shape.plane_pitch + h / 8 * 8 * shape.row_pitch + in_row / 128 * 1024 + h % 8 * 128 + in_row % 128;
    return d * shape.plane_pitch + h * shape.row_pitch + (shape.swizzled ? 0 : h / shape.step * 16) + in_row;
}

INLINE uint swizzle_of(Shape shape, uint h) { return shape.swizzled ? h / shape.step % 8 * 16 : 0; }

INLINE uint byte_in_patch(Shape shape, uint d, uint h, uint w, uint channel) {
    return unswizzled_byte(shape, d, h, w, channel) ^ swizzle_of(shape, h);
}

INLINE void put_chunk(local uchar *to, const uint halves[8], uint count) {
    const uint4 words = {halves[0] | halves[1] << 16, halves[2] | halves[3] << 16, halves[4] | halves[5] << 16, halves[6] | halves[7] << 16};
    if (count == 8) ALIGNED(local, uint, 4, to) = words;
    else ALIGNED(local, uint, 2, to) = words.lo;
}

// A work-item keeps to one run of channels in one column, and takes every `down`-th row.
INLINE void stage_runs(local uchar *patch, Shape shape, Source source, Corner at) {
    const uint run = shape.copied ? shape.copied : min(shape.padded, 8u), runs = TILE_G * shape.padded / run;
    const uint across = shape.copied == 8 ? CEIL_DIV(runs * shape.columns, 8) * 8 : runs * shape.columns;
    ROLLED IN_WARPS(i, member_of_team(), across * shape.down, TEAM_SIZE) {
        const uint place = i % across, channel = (shape.channels_last ? place % runs : place / shape.columns) * run;
        const int w = shape.channels_last ? place / runs : place % shape.columns, first_h = i / across;
        if (place >= runs * shape.columns) continue;
        const int g = channel / shape.padded, c = channel % shape.padded;
        const bool exists = (g < source.groups) & (c < source.channels) & within(at.w + w, source.width);
        global const ushort *top = source.corner + (g * source.g + c * source.c + first_h * source.h + w * source.w);
        EACH(d, shape.depth) EACH(j, CEIL_DIV(shape.rows, shape.down)) {
            const int h = first_h + j * shape.down;
            const bool is_staged = (j + 1) * shape.down <= shape.rows || h < shape.rows;
            const bool inside = exists & is_staged & within(at.d + d, source.depth) & within(at.h + h, source.height);
            global const ushort *from = top + (d * source.d + j * (int)shape.down * source.h);
            local uchar *to = patch + byte_in_patch(shape, d, h, w, channel);
            uint halves[8] = {0};
            EACH(k, shape.copied ? 0 : run) if (inside & (c + k < source.channels)) halves[k] = from[k * source.c];
            if (is_staged && shape.copied) start_copy(to, from, 2 * run, inside);
            if (is_staged && !shape.copied) put_chunk(to, halves, run);
        }
    }
}

// Otherwise a piece is one chunk of a vector of pixels. It comes in one load for each channel, and must be turned. With
// the channels last, those loads are simply adjacent.
typedef struct { int w, h, d, run; } Piece;

#define PIECE_CHANNELS(shape) min(shape.padded, 8u)
#define LOADS(shape) min(shape.channels, PIECE_CHANNELS(shape))
#define EACH_LOAD(k, shape) EACH(k, 8) if (k < LOADS(shape))
#define VECTORS(shape) CEIL_DIV(shape.lead + shape.columns, shape.vector)
#define PIECES(shape) (VECTORS(shape) * shape.rows * shape.depth * TILE_G * shape.padded / PIECE_CHANNELS(shape))

INLINE Piece piece_at(Shape shape, uint number, bool rows_first) {
    const uint first = small_digit(&number, rows_first ? shape.rows : VECTORS(shape));
    const uint second = small_digit(&number, rows_first ? VECTORS(shape) : shape.rows), d = small_digit(&number, shape.depth);
    return (Piece){(rows_first ? second : first) * shape.vector - shape.lead, rows_first ? first : second, d, number};
}

// The first `count` of a piece's loads are inside the tensor.
typedef struct { global const ushort *first; index_t step; int count; } Loads;
#define IS_INSIDE(loads, k, shape) ((shape.channels % 8 ? k : 0) < loads.count)

INLINE Loads loads_of(Piece piece, Shape shape, Source source, Corner at) {
    const int g = piece.run * PIECE_CHANNELS(shape) / shape.padded, c = piece.run * PIECE_CHANNELS(shape) % shape.padded;
    const bool inside = (g < min(source.groups, (index_t)TILE_G)) & within(at.d + piece.d, source.depth) &
                        within(at.h + piece.h, source.height) & within(at.w + piece.w, source.width);
    return (Loads){source.corner + (g * source.g + c * source.c + piece.d * source.d + piece.h * source.h + piece.w * source.w),
                   shape.channels_last ? (index_t)shape.vector : source.c, inside ? source.channels - c : 0};
}

#define READ_WORDS(words, space, from, shape)                                                            \
    const uint2 read = shape.vector == 4 ? ALIGNED(space const, uint, 2, from) : ALIGNED(space const, uint, 1, from); \
    words[0] = read.x, words[1] = read.y

INLINE void put_piece(local uchar *patch, Shape shape, Piece piece, uint words[8][2]) {
    EACH(j, 4) if (j < shape.vector) {
        uint halves[8];
        EACH(c, 8) {
            const uint i = shape.channels_last ? j * shape.channels + c : c * shape.vector + j;
            halves[c] = c < LOADS(shape) ? words[i / shape.vector][i % shape.vector / 2] >> i % 2 * 16 & 0xffff : 0;
        }
        if (within(piece.w + j, shape.columns))
            put_chunk(patch + byte_in_patch(shape, piece.d, piece.h, piece.w + j, piece.run * PIECE_CHANNELS(shape)), halves, PIECE_CHANNELS(shape));
    }
}

#define BATCH 3  // pieces that a work-item waits for at once
INLINE void stage_pieces(local uchar *patch, Shape shape, Source source, Corner at) {
    ROLLED IN_WARPS(first, member_of_team(), PIECES(shape), BATCH * TEAM_SIZE) {
        uint words[BATCH][8][2];
        EACH(b, BATCH) {
            const Loads loads = loads_of(piece_at(shape, first + b * TEAM_SIZE, false), shape, source, at);
            EACH(k, 8) words[b][k][0] = words[b][k][1] = 0;
            if (loads.count > 0) EACH_LOAD(k, shape) if (IS_INSIDE(loads, k, shape)) { READ_WORDS(words[b][k], global, loads.first + k * loads.step, shape); }
        }
        EACH(b, BATCH) if (first + b * TEAM_SIZE < PIECES(shape)) put_piece(patch, shape, piece_at(shape, first + b * TEAM_SIZE, false), words[b]);
    }
}

INLINE uint byte_in_raw(Shape shape, Piece piece, int k) {
    const uint line = (piece.run * shape.depth + piece.d) * shape.rows + piece.h;
    return 2 * (k * PIECES(shape) * shape.vector + line * VECTORS(shape) * shape.vector + piece.w + shape.lead);
}

// A tensor has BUFFERS places, the second behind the first. Patches use them in turn, unless they come in pieces: then
// the second takes those raw, and `settle` turns them into the first.
#define COMES_RAW(shape) (BUFFERS == 2 && shape.vector > 1)

INLINE local uchar *patch_in(local uchar *places, Shape shape, uint turn) {
    return places + (COMES_RAW(shape) ? 0 : turn % BUFFERS) * shape.depth * shape.plane_pitch;
}

INLINE void start_staging(local uchar *places, uint turn, Shape shape, Source source, Corner at) {
    if (shape.vector == 1) stage_runs(patch_in(places, shape, turn), shape, source, at);
    else if (!COMES_RAW(shape)) stage_pieces(places, shape, source, at);
    else ROLLED IN_WARPS(i, member_of_team(), PIECES(shape), TEAM_SIZE) {
        const Loads loads = loads_of(piece_at(shape, i, false), shape, source, at);
        local uchar *raw = places + shape.depth * shape.plane_pitch + 2 * shape.vector * i;
        EACH_LOAD(k, shape) start_copy(raw + 2 * shape.vector * k * PIECES(shape), loads.first + k * loads.step, 2 * shape.vector, IS_INSIDE(loads, k, shape));
    }
}

// Once the team's copies have arrived, and it has done with the last patch. Neighbours take rows, which differ in banks.
INLINE void settle(local uchar *places, Shape shape) {
    _Pragma("unroll 2") IN_WARPS(i, member_of_team(), COMES_RAW(shape) * PIECES(shape), TEAM_SIZE) {
        const Piece piece = piece_at(shape, i, true);
        uint words[8][2];
        EACH_LOAD(k, shape) { READ_WORDS(words[k], local, places + shape.depth * shape.plane_pitch + byte_in_raw(shape, piece, k), shape); }
        put_piece(places, shape, piece, words);
    }
}
