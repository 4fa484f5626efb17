// Patches of a 16-bit tensor in local memory, as operands of mma.sync (Ampere and later).
//
// Patch    Pixels hold TILE_G groups of padded channels, whatever the tensor's layout, and are 0 outside its borders.
//          Every `step`-th row starts 16 bytes later, so that the same pixel of eight rows meets every bank once.
// Units    A pixel's window is a list of UNITS runs of 8 elements: 8 channels of one tap, or 4 channels of two.
//          The window has WINDOW_D x WINDOW_H x WINDOW_W taps, GAP apart, from CORNER on.
// Groups   MERGED of the layer's groups count as one, whose weights are 0 between them. C, K and G are of those.
#include "windows.h"

#define ROW_UNITS CEIL_DIV(WINDOW_W * IMAGE_PADDED, 8)
#define UNITS (WINDOW_D * WINDOW_H * ROW_UNITS)
#define UNIT_PAIRS CEIL_DIV(UNITS, 2)

// Pitches are in bytes. With `is_aligned`, 8 channels are 16 aligned bytes of the tensor.
typedef struct { uint padded, depth, rows, columns, step, pixel_pitch, row_pitch, plane_pitch; bool channels_last, is_aligned; } Shape;
typedef struct { index_t g, n; int d, h, w; } Corner;
typedef struct { global const ushort *first; index_t start, g, c, d, h, w, groups; int channels, depth, height, width; } Source;

#define SHAPE(name) ((Shape){name##_PADDED, name##_DEPTH, name##_ROWS, name##_COLUMNS, name##_STEP, name##_PIXEL_PITCH, \
                             name##_ROW_PITCH, name##_PLANE_PITCH, name##_CHANNELS_LAST, name##_IS_ALIGNED})
#define SOURCE(name, pointer, at, channels, depth, height, width)                                        \
    ((Source){pointer + name##_OFFSET, DISTANCE(name, at.g, at.n, 0, at.d, at.h, at.w), STRIDE(name, 0), STRIDE(name, 2), \
              STRIDE(name, 3), STRIDE(name, 4), STRIDE(name, 5), G - at.g, channels, depth, height, width})

INLINE uint byte_in_patch(Shape shape, uint d, uint h, uint w, uint channel) {
    return d * shape.plane_pitch + h * shape.row_pitch + h / shape.step * 16 + w * shape.pixel_pitch + 2 * channel;
}

// Starts to fill a patch, in pieces of up to 8 channels. `finish_staging` waits for all that were started.
INLINE void stage(local uchar *patch, Shape shape, Source source, Corner at) {
    const uint run = min(shape.padded, 8u), runs = TILE_G * shape.padded / run;
    _Pragma("unroll 4") for (uint i = get_local_id(0); i < runs * shape.depth * shape.rows * shape.columns; i += GROUP_SIZE) {
        uint d = i, channel = shape.channels_last ? small_digit(&d, runs) * run : 0;
        const uint w = small_digit(&d, shape.columns), h = small_digit(&d, shape.rows);
        if (!shape.channels_last) channel = small_digit(&d, runs) * run;
        const int g = channel / shape.padded, c = channel % shape.padded;
        const bool inside = g < source.groups && c < source.channels && within(at.d + d, source.depth) && within(at.h + h, source.height) &&
                            within(at.w + w, source.width);
        const index_t position = source.start + g * source.g + c * source.c + (int)d * source.d + (int)h * source.h + (int)w * source.w;
        global const ushort *from = source.first + (inside ? position : 0);
        local uchar *to = patch + byte_in_patch(shape, d, h, w, channel);
        if (shape.is_aligned) {
            asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;"
                         : : "r"(LOCAL_ADDRESS(to)), "l"((ulong)from), "n"(16), "r"(inside ? 16 : 0));
        } else {
            uint words[4] = {0};
            UNROLL for (int j = 0; j < min((int)run, source.channels); j++) {
                const bool exists = inside && (source.channels % run == 0 || c + j < source.channels);
                const uint element = from[exists ? j * source.c : 0];
                words[j / 2] |= (exists ? element : 0) << j % 2 * 16;
            }
            if (run == 8) ALIGNED(local, uint, 4, to) = (uint4)(words[0], words[1], words[2], words[3]);
            else ALIGNED(local, uint, 2, to) = (uint2)(words[0], words[1]);
        }
    }
}

INLINE void finish_staging(void) {
    asm volatile("cp.async.wait_all;" : : : "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
}

// An element of the window. Past the last unit, and in the padding of a row or a pixel, it does not exist.
typedef struct { uint d, h, w, c; bool exists; } Tap;

INLINE Tap tap_of(uint unit, uint element) {
    uint d = unit;
    const uint in_row = small_digit(&d, ROW_UNITS) * 8 + element, h = small_digit(&d, WINDOW_H);
    const uint w = in_row / IMAGE_PADDED, c = in_row % IMAGE_PADDED;
    return (Tap){d, h, w, c, unit < UNITS && w < WINDOW_W && c < C};
}

// From a pixel's first tap to one of its units. One that does not exist repeats the last.
INLINE uint unit_offset(uint unit) {
    const Tap tap = tap_of(min(unit, (uint)UNITS - 1), 0);
    return byte_in_patch(SHAPE(IMAGE), tap.d * GAP_D, tap.h * GAP_H, tap.w * GAP_W, tap.c);
}

// Four matrices of 8 x 8. Each lane gives the address of one row; lanes 8 * i to 8 * i + 7 those of matrix i.
#define DEFINE_MATRIX_LOAD(name, manner)                                                                 \
    INLINE uint4 name(uint address) {                                                                    \
        uint a, b, c, d;                                                                                 \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" manner ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address));                               \
        return (uint4)(a, b, c, d);                                                                      \
    }
DEFINE_MATRIX_LOAD(load_matrices, "")
DEFINE_MATRIX_LOAD(load_transposed, ".trans")

// sums (16 x 8) += a (16 x 16) * b (16 x 8). A lane holds rows lane / 4 + {0, 8} of columns 2 * (lane % 4) + {0, 1}.
#define mma_types_float16 "f16.f16"
#define mma_types_bfloat16 "bf16.bf16"
INLINE void mma(float sums[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." JOIN(mma_types_, OPERAND_TYPE) ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

#define EACH_BLOCK(m, n) UNROLL for (int m = 0; m < BLOCKS_M; m++) UNROLL for (int n = 0; n < BLOCKS_N; n++)

// The tiles of pixels, TILE_D x TILE_H x TILE_W each, are numbered across the batch.
#define TILES (N * CEIL_DIV(O, TILE_D) * CEIL_DIV(P, TILE_H) * CEIL_DIV(Q, TILE_W))

INLINE Corner tile_at(index_t g, index_t number, const Sizes sizes) {
    const int w = digit(&number, CEIL_DIV(Q, TILE_W)) * TILE_W, h = digit(&number, CEIL_DIV(P, TILE_H)) * TILE_H;
    const int d = digit(&number, CEIL_DIV(O, TILE_D)) * TILE_D;
    return (Corner){g, number, d, h, w};
}

INLINE void stage_image(local uchar *patch, global const ushort *image, Corner tile, const Sizes sizes) {
    const Corner at = {tile.g, tile.n, tile.d * STEP_D + CORNER_D, tile.h * STEP_H + CORNER_H, tile.w * STEP_W + CORNER_W};
    stage(patch, SHAPE(IMAGE), SOURCE(IMAGE, image, at, C, D, H, W), at);
}
