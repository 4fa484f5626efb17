// A patch of the image as the first operand of tensor cores: of mma.sync, or WITH_WGMMA of Hopper's wider instruction.
//
// Window     A pixel meets WINDOW_D x WINDOW_H x WINDOW_W taps, GAP apart, from CORNER on. A strand is one chunk of channels
//            in one row of those. It has SLIDES units of 8 elements: 8 channels of one tap, or 4 channels of two.
// Fragments  hold two strands of two pixels, RUN_W apart, in 8 rows. One serves every pixel and slide that meet its column.
// Groups     MERGED of the layer's groups count as one, whose weights are 0 between them. C, K and G are of those.
#include "hopper.h"
#include "staging.h"
#include "windows.h"

#define CHUNKS CEIL_DIV(IMAGE_PADDED, 8)
#define STRANDS (WINDOW_D * WINDOW_H * CHUNKS)
#define PAIRS CEIL_DIV(STRANDS, 2)
#define UNIT_TAPS (IMAGE_PADDED < 8 ? 2 : 1)
#define SLIDES CEIL_DIV(WINDOW_W, UNIT_TAPS)

// An element of the window. Past the last strand, and in the padding of a row or a pixel, it does not exist.
typedef struct { uint d, h, w, c; bool exists; } Tap;

INLINE Tap tap_of(uint strand, uint slide, uint element) {
    uint d = strand;
    const uint c = small_digit(&d, CHUNKS) * 8 + element % (8 / UNIT_TAPS), h = small_digit(&d, WINDOW_H);
    const uint w = slide * UNIT_TAPS + element / (8 / UNIT_TAPS);
    return (Tap){d, h, w, c, strand < STRANDS && w < WINDOW_W && c < C};
}

// From a pixel's first tap to one of its strands, with the rows that this moves down in the last three bits. A strand
// that does not exist repeats the last.
INLINE uint strand_offset(uint strand) {
    const Tap tap = tap_of(min(strand, (uint)STRANDS - 1), 0, 0);
    return unswizzled_byte(SHAPE(IMAGE), tap.d * GAP_D, tap.h * GAP_H, 0, tap.c) | swizzle_of(SHAPE(IMAGE), tap.h * GAP_H) / 16;
}

typedef struct { uint4 at[RUN_W][SLIDES]; } Fragments;

// Those of one pixel of the run, after those of the pixels before it.
INLINE void load_fragments(Fragments *fragments, uint first_tap, uint strand, int pixel) {
    const uint address = first_tap + (IMAGE_SWIZZLED ? strand & ~7u : strand);
    const uint swizzle = swizzle_of(SHAPE(IMAGE), (strand + (uint)get_local_id(0)) % 8 * STEP_H);
    EACH(slide, SLIDES) {
        bool is_loaded = false;
        EACH(back, RUN_W) {
            const int later = slide + back * STEP_W / (UNIT_TAPS * GAP_W);
            if (back && back <= pixel && back * STEP_W % (UNIT_TAPS * GAP_W) == 0 && later < SLIDES)
                fragments->at[pixel][slide] = fragments->at[pixel - back][later], is_loaded = true;
        }
        const uint column = pixel * STEP_W + slide * UNIT_TAPS * GAP_W;
        if (!is_loaded) fragments->at[pixel][slide] = load_matrices((address + column * IMAGE_PIXEL_PITCH) ^ swizzle, RESULT_IS_WEIGHTS);
    }
}

// The second operand has BLOCKS_N blocks of 8 columns by 16 terms.
#if WITH_WGMMA

typedef struct { ulong descriptor; } Columns;

INLINE void add_product(float sums[4 * BLOCKS_N], uint4 a, Columns b) { WGMMA_FROM_REGISTERS(sums, a, b.descriptor, RESULT_IS_WEIGHTS); }
#define BEGIN_PRODUCTS() WGMMA_BEGIN()
#define END_PRODUCTS() WGMMA_COMMIT(); if (LAGS) WGMMA_WAIT(1); else WGMMA_WAIT(0)  // the next fragments load meanwhile
#define FINISH_PRODUCTS() WGMMA_WAIT(0)
#define PIN(sums) WGMMA_PIN(sums)

#else

typedef struct { uint4 pairs[CEIL_DIV(BLOCKS_N, 2)]; } Columns;

INLINE void add_product(float sums[4 * BLOCKS_N], uint4 a, Columns b) {
    EACH(n, BLOCKS_N) mma(sums + 4 * n, a, n % 2 ? b.pairs[n / 2].hi : b.pairs[n / 2].lo);
}
#define BEGIN_PRODUCTS()
#define END_PRODUCTS()
#define FINISH_PRODUCTS()
#define PIN(sums)

#endif

INLINE void meet_team(void) {
    if (TEAM_SIZE == GROUP_SIZE) barrier(CLK_LOCAL_MEM_FENCE);
    else asm volatile("bar.sync %0, %1;" : : "r"((uint)get_local_id(0) / TEAM_SIZE + 1), "n"(TEAM_SIZE) : "memory");
}

INLINE void finish_copies(void) {
    COMMIT_COPIES();
    WAIT_FOR_COPIES(0);
}

// Before a barrier behind which the second operand is read.
INLINE void publish_columns(void) {
#if WITH_WGMMA
    show_to_copy_engine();
#endif
}

// The tiles of pixels, TILE_D x TILE_H x TILE_W each, are numbered across the batch.
#define TILES (N * CEIL_DIV(O, TILE_D) * CEIL_DIV(P, TILE_H) * CEIL_DIV(Q, TILE_W))
#define SPOTS (TILE_D * TILE_H / 8 * TILE_W / (2 * RUN_W))

INLINE Corner tile_at(index_t g, index_t number, const Sizes sizes) {
    const int w = digit(&number, CEIL_DIV(Q, TILE_W)) * TILE_W, h = digit(&number, CEIL_DIV(P, TILE_H)) * TILE_H;
    const int d = digit(&number, CEIL_DIV(O, TILE_D)) * TILE_D;
    return (Corner){g, number, d, h, w};
}

// A warp takes a spot of the tile at a time: 8 rows by two runs of pixels.
typedef struct { uint d, h, w; } Spot;

INLINE Spot spot_at(uint number) {
    const uint w = small_digit(&number, TILE_W / (2 * RUN_W)) * 2 * RUN_W, h = small_digit(&number, TILE_H / 8) * 8;
    return (Spot){number, h, w};
}

INLINE void start_image(local uchar *places, uint turn, global const ushort *image, Corner tile, const Sizes sizes) {
    const Corner at = {tile.g, tile.n, tile.d * STEP_D + CORNER_D, tile.h * STEP_H + CORNER_H, tile.w * STEP_W + CORNER_W};
    start_staging(places, turn, SHAPE(IMAGE), SOURCE(IMAGE, image, at, 0, C, D, H, W), at);
}
