// Patches of a 16-bit tensor in local memory, for tensor cores, and filling them. A team of TEAM_SIZE work-items does that.
//
// Patch   Pixels hold TILE_G groups of padded channels, in chunks of 8, whatever the tensor's layout, and are 0 outside
//         its borders. The host lays them out so that the same chunk of a pixel in eight rows meets every bank once.
#include "warps.h"

// All are known at compile time, and pitches are in bytes. Every `skewed`-th row starts `skew` later. `copied` channels
// or `vector` pixels are aligned in the tensor; the first column is `lead` pixels into such a vector.
typedef struct {
    uint padded, depth, rows, columns, skewed, skew, chunk_pitch, pixel_pitch, row_pitch, plane_pitch, copied, vector, lead, down;
    bool channels_last;
} Shape;
typedef struct { index_t g, n; int d, h, w; } Corner;
typedef struct { global const ushort *corner; index_t g, c, d, h, w, groups; int channels, depth, height, width; } Source;

#define SHAPE(name)                                                                                      \
    ((Shape){name##_PADDED, name##_DEPTH, name##_ROWS, name##_COLUMNS, name##_SKEWED, name##_SKEW, name##_CHUNK_PITCH, \
             name##_PIXEL_PITCH, name##_ROW_PITCH, name##_PLANE_PITCH, name##_COPIED, name##_VECTOR, name##_LEAD, name##_DOWN, \
             name##_CHANNELS_LAST})
#define SOURCE(name, pointer, at, first, channels, depth, height, width)                                 \
    ((Source){pointer + POSITION(name, at.g, at.n, first, at.d, at.h, at.w), STRIDE(name, 0), STRIDE(name, 2), STRIDE(name, 3), \
              STRIDE(name, 4), STRIDE(name, 5), G - at.g, channels, depth, height, width})

INLINE uint member_of_team(void) { return (uint)get_local_id(0) % TEAM_SIZE; }

INLINE uint byte_in_patch(Shape shape, uint d, uint h, uint w, uint channel) {
    return d * shape.plane_pitch + h * shape.row_pitch + h / shape.skewed * shape.skew + w * shape.pixel_pitch +
           channel / 8 * shape.chunk_pitch + channel % 8 * 2;
}

INLINE void put_chunk(local uchar *to, const uint halves[8], uint count) {
    const uint4 words = {halves[0] | halves[1] << 16, halves[2] | halves[3] << 16, halves[4] | halves[5] << 16, halves[6] | halves[7] << 16};
    if (count == 8) ALIGNED(local, uint, 4, to) = words;
    else ALIGNED(local, uint, 2, to) = words.lo;
}

// A work-item keeps to one run of channels in one column, and takes every `down`-th row.
INLINE void stage_runs(local uchar *patch, Shape shape, Source source, Corner at) {
    const uint run = shape.copied ? shape.copied : min(shape.padded, 8u), runs = TILE_G * shape.padded / run;
    ROLLED for (uint i = member_of_team(); i < runs * shape.columns * shape.down; i += TEAM_SIZE) {
        uint rest = i, channel = shape.channels_last ? small_digit(&rest, runs) * run : 0;
        const int w = small_digit(&rest, shape.columns), first_h = small_digit(&rest, shape.down);
        if (!shape.channels_last) channel = small_digit(&rest, runs) * run;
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

// With the channels first, a work-item turns a vector of pixels from each channel of a chunk. It loads BATCH at once.
#define BATCH 2
INLINE void stage_vectors(local uchar *patch, Shape shape, Source source, Corner at) {
    const uint run = min(shape.padded, 8u), runs = TILE_G * shape.padded / run, vectors = CEIL_DIV(shape.lead + shape.columns, shape.vector);
    const uint count = vectors * shape.rows * shape.depth * runs;
    ROLLED for (uint first = member_of_team(); first < count; first += BATCH * TEAM_SIZE) {
        uint words[BATCH][8][2];
        int columns[BATCH], places[BATCH];
        EACH(b, BATCH) {
            uint rest = first + b * TEAM_SIZE;
            const int w = small_digit(&rest, vectors) * shape.vector - shape.lead, h = small_digit(&rest, shape.rows);
            const int d = small_digit(&rest, shape.depth), g = rest * run / shape.padded, c = rest * run % shape.padded;
            const bool inside = (rest < runs) & (g < source.groups) & within(at.d + d, source.depth) & within(at.h + h, source.height) &
                                within(at.w + w, source.width);
            global const ushort *from = source.corner + (g * source.g + c * source.c + d * source.d + h * source.h + w);
            EACH(k, 8) {
                uint2 pixels = 0;
                if (inside & (k < run) & (c + (source.channels % run ? k : 0) < source.channels))
                    pixels = shape.vector == 4 ? ALIGNED(global const, uint, 2, from + k * source.c) : ALIGNED(global const, uint, 1, from + k * source.c);
                words[b][k][0] = pixels.x, words[b][k][1] = pixels.y;
            }
            columns[b] = rest < runs ? w : (int)shape.columns, places[b] = byte_in_patch(shape, d, h, w, rest * run);
        }
        EACH(b, BATCH) EACH(j, shape.vector) {
            uint halves[8];
            EACH(k, 8) halves[k] = words[b][k][j / 2] >> j % 2 * 16 & 0xffff;
            if (within(columns[b] + j, shape.columns)) put_chunk(patch + (places[b] + j * (int)shape.pixel_pitch), halves, run);
        }
    }
}

// Starts to fill a patch.
INLINE void stage(local uchar *patch, Shape shape, Source source, Corner at) {
    if (shape.vector > 1) stage_vectors(patch, shape, source, at);
    else stage_runs(patch, shape, source, at);
}
