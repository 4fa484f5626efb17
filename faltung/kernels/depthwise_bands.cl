// Depthwise convolution with long filter rows on tensor cores. A filter row is a banded matrix, which takes rows of the
// image to rows of the result.
//
// Tile   TILE_N images by TILE_H rows by TILE_W pixels of one channel. A spot is 16 * BLOCKS_M of those rows, counted
//        across the images, by SPOT_W pixels.
// Patch  Its columns start at a multiple of 16, LEAD before the first that a tap meets. Blocks of 16 columns that lie
//        outside the image are neither filled nor read.
#include "epilogue.h"
#include "warps.h"

#define WARPS (GROUP_SIZE / 32)
#define SPAN ((S - 1) * DILATION_W + 1)
#define BAND CEIL_DIV(LEAD + SPAN + 15, 16)  // the blocks of columns that one block of pixels meets
#define PATCH_H (TILE_H + (R - 1) * DILATION_H)
#define PATCH_W (TILE_W + 16 * (BAND - 1))
#define PITCH(columns) ((columns) + 8)  // odd in 16 bytes, which spreads the banks
#define TILE_ROWS (TILE_N * TILE_H)
#define SPOTS (CEIL_DIV(TILE_ROWS, 16 * BLOCKS_M) * TILE_W / SPOT_W)
#define SPOT_BLOCKS (SPOT_W / 16 + BAND - 1)
#define TILES (CEIL_DIV(N, TILE_N) * CEIL_DIV(P, TILE_H) * CEIL_DIV(Q, TILE_W))
#define HAS_BLOCK(first, width) within(first, CEIL_DIV(width, 16) * 16)

typedef struct { index_t g, n; int h, w; } Corner;
typedef struct { global const ushort *corner; index_t n, h, w; int height, width, copied; } Source;

#define SOURCE(name, pointer, at, height, width) \
    ((Source){pointer + POSITION(name, at.g, at.n, 0, 0, at.h, at.w), STRIDE(name, 1), STRIDE(name, 4), STRIDE(name, 5), height, width, name##_COPIED})

INLINE Corner tile_at(index_t g, index_t number, const Sizes sizes) {
    const int w = digit(&number, CEIL_DIV(Q, TILE_W)) * TILE_W, h = digit(&number, CEIL_DIV(P, TILE_H)) * TILE_H;
    return (Corner){g, number * TILE_N, h, w};
}

INLINE Corner under(Corner tile, const Sizes sizes) { return (Corner){tile.g, tile.n, tile.h - PAD_H, tile.w - PAD_W - LEAD}; }

// A work-item keeps to one run of a row, and takes it from every image.
INLINE void stage(local ushort *patch, uint rows, uint columns, Source source, Corner at, const Sizes sizes) {
    const int first = max(-at.w, 0), runs = (min((int)columns, CEIL_DIV(source.width, 16) * 16 - at.w) - first) / source.copied;
    ROLLED IN_WARPS(i, get_local_id(0), rows * max(runs, 0), GROUP_SIZE) {
        const int h = i / runs, w = first + i % runs * source.copied;
        const bool exists = within(at.h + h, source.height) & within(at.w + w, source.width);
        _Pragma("unroll 8") for (int n = 0; n < TILE_N; n++) {
            global const ushort *from = source.corner + (n * source.n + h * source.h + w * source.w);
            local ushort *to = patch + (n * rows + h) * PITCH(columns) + w;
            if (source.copied > 1) start_copy(to, from, 2 * source.copied, exists & (at.n + n < N));
            else *to = exists & (at.n + n < N) ? *from : 0;
        }
    }
}

INLINE void finish_staging(void) {
    COMMIT_COPIES();
    WAIT_FOR_COPIES(0);
    barrier(CLK_LOCAL_MEM_FENCE);
}

// Where the patch has the row that a row of the tile meets with its first tap. One past the last repeats that.
INLINE uint address_under(local const ushort *patch, uint row, uint column) {
    row = min(row, (uint)TILE_ROWS - 1);
    return LOCAL_ADDRESS(patch) + 2 * ((row / TILE_H * PATCH_H + row % TILE_H) * PITCH(PATCH_W) + column);
}
#define TAP_ROW_BYTES (2 * DILATION_H * PITCH(PATCH_W))

#if !RESULT_IS_WEIGHTS

#define FIRST_EIGHT (LEAD / 8)  // of the columns that a block of 8 pixels meets
#define EIGHTS ((LEAD + SPAN + 6) / 8 + 1 - FIRST_EIGHT)

INLINE ushort weight_at(global const ushort *weights, index_t g, int r, int reach, const Sizes sizes) {
    return within(reach, SPAN) && reach % DILATION_W == 0 ? weights[POSITION(WEIGHTS, g, 0, 0, 0, r, reach / DILATION_W)] : 0;
}

// A warp turns its sums in local memory, so that it stores whole rows.
INLINE void store_block(float sums[SPOT_W / 2], local float *turned, Corner tile, uint first_row, uint first_w, Channels channels,
                        EPILOGUE_PARAMETERS) {
    const uint lane = get_local_id(0) % 32;
    meet_warp();
    EACH(i, SPOT_W / 4)
        ALIGNED(local, float, 2, turned + (lane / 4 + i % 2 * 8) * PITCH(SPOT_W) + i / 2 * 8 + lane % 4 * 2) = (float2)(sums[2 * i], sums[2 * i + 1]);
    meet_warp();
    EACH(turn, 16 * SPOT_W / OUT_LANES / 32) {
        const uint i = (turn * 32 + lane) * OUT_LANES, row = first_row + i / SPOT_W;
        const index_t n = tile.n + (int)(row / TILE_H);
        const int h = tile.h + row % TILE_H, w = tile.w + first_w + i % SPOT_W;
        const sums_t run = ALIGNED(local, float, OUT_LANES, turned + i / SPOT_W * PITCH(SPOT_W) + i % SPOT_W);
        if ((row < TILE_ROWS) & (n < N) & (h < P) & (w < Q))
            store_with(EPILOGUE_ARGUMENTS, channels, site_at(sizes, tile.g, n, 0, 0, h, w), site_at(sizes, 0, 0, 0, 0, 0, 1), OUT_LANES, run);
    }
}

KERNEL depthwise_bands(global const ushort *restrict image, global const ushort *restrict weights, EPILOGUE_PARAMETERS) {
    local ushort patch[TILE_N * PATCH_H * PITCH(PATCH_W)] __attribute__((aligned(16)));
    local uint neighbours[R][8 * EIGHTS + 8];  // each pair of adjacent weights, from 7 before the first eight on
    local float turned[WARPS][16 * PITCH(SPOT_W)] __attribute__((aligned(32)));
    const uint lane = get_local_id(0) % 32, warp = warp_index();
    index_t number = get_group_id(0);
    const index_t g = digit(&number, G);
    const Corner tile = tile_at(g, number, sizes), at = under(tile, sizes);
    stage(patch, PATCH_H, PATCH_W, SOURCE(IMAGE, image, at, H, W), at, sizes);
    _Pragma("unroll 4") for (uint i = get_local_id(0); i < R * (8 * EIGHTS + 8); i += GROUP_SIZE) {
        const int r = i / (8 * EIGHTS + 8), j = i % (8 * EIGHTS + 8), reach = j - 7 - LEAD % 8;
        neighbours[r][j] = weight_at(weights, g, r, reach, sizes) | (uint)weight_at(weights, g, r, reach + 1, sizes) << 16;
    }
    const Channels channels = channels_at(EPILOGUE_ARGUMENTS, site_at(sizes, g, 0, 0, 0, 0, 0), site_at(sizes, 0, 0, 0, 0, 0, 1), OUT_LANES);
    finish_staging();

    ROLLED for (uint spot = warp; spot < SPOTS; spot += WARPS) {
        const uint first_w = spot % (TILE_W / SPOT_W) * SPOT_W, first_row = spot / (TILE_W / SPOT_W) * 16 * BLOCKS_M;
        uint addresses[BLOCKS_M];
        float sums[BLOCKS_M][SPOT_W / 2];
        EACH(m, BLOCKS_M) {
            addresses[m] = address_under(patch, first_row + 16 * m + lane % 16, first_w + lane / 16 * 8);
            EACH(i, SPOT_W / 2) sums[m][i] = 0;
        }
        _Pragma("unroll 2") for (int r = 0; r < R; r++) {
            uint band[EIGHTS];
            EACH(i, EIGHTS) band[i] = neighbours[r][8 * i + 7 + lane % 4 * 2 - lane / 4];
            EACH(block, SPOT_BLOCKS) {
                if (!HAS_BLOCK(at.w + first_w + 16 * block, W)) continue;
                EACH(m, BLOCKS_M) {
                    const uint4 rows = load_plain(addresses[m] + r * TAP_ROW_BYTES + 32 * block);
                    EACH(j, SPOT_W / 8) {
                        const int i = 2 * block - j - FIRST_EIGHT;
                        if (within(i + 1, EIGHTS + 1)) mma(sums[m] + 4 * j, rows, (uint2)(i >= 0 ? band[i] : 0, i + 1 < EIGHTS ? band[i + 1] : 0));
                    }
                }
            }
        }
        EACH(m, BLOCKS_M) store_block(sums[m], turned[warp], tile, first_row + 16 * m, first_w, channels, EPILOGUE_ARGUMENTS);
    }
}

#else

// For each filter row, a warp sums the products of 16 pixels with all the columns of their band. A tap is one diagonal
// of that. It owns OWN_ROWS filter rows; SHARERS warps own the same ones. A work-group takes every WALKERS-th tile.
#define SHARERS (WARPS / CEIL_DIV(R, OWN_ROWS))
#define IS_MET(eight) (8 * (eight) + 7 >= LEAD && 8 * (eight) < LEAD + SPAN + 15)
#define PATCH_BYTES (2 * TILE_N * PATCH_H * PITCH(PATCH_W))
#define STAGED_BYTES (PATCH_BYTES + 2 * CEIL_DIV(TILE_ROWS, 16) * 16 * PITCH(TILE_W))
#define PRODUCTS_BYTES (4 * 16 * 16 * BAND)

KERNEL depthwise_bands(global const ushort *restrict image, global const ushort *restrict features, EPILOGUE_PARAMETERS) {
    local uchar memory[STAGED_BYTES > WARPS * PRODUCTS_BYTES ? STAGED_BYTES : WARPS * PRODUCTS_BYTES] __attribute__((aligned(16)));
    local float shares[SHARERS][R][S];
    local ushort *patch = (local ushort *)memory, *gradients = (local ushort *)(memory + PATCH_BYTES);
    const uint lane = get_local_id(0) % 32, sharer = warp_index() % SHARERS, first_r = warp_index() / SHARERS * OWN_ROWS;
    index_t walker = get_group_id(0);
    const index_t g = digit(&walker, G);
    for (uint i = TILE_ROWS * PITCH(TILE_W) + get_local_id(0); i < (STAGED_BYTES - PATCH_BYTES) / 2; i += GROUP_SIZE) gradients[i] = 0;
    float sums[OWN_ROWS][8 * BAND];
    EACH(r, OWN_ROWS) EACH(i, 8 * BAND) sums[r][i] = 0;

    ROLLED for (index_t number = walker; number < TILES; number += WALKERS) {
        const Corner tile = tile_at(g, number, sizes), at = under(tile, sizes);
        stage(patch, PATCH_H, PATCH_W, SOURCE(IMAGE, image, at, H, W), at, sizes);
        stage(gradients, TILE_H, TILE_W, SOURCE(FEATURES, features, tile, P, Q), tile, sizes);
        finish_staging();
        ROLLED for (uint spot = sharer; spot < SPOTS; spot += SHARERS) {
            const uint first_w = spot % (TILE_W / SPOT_W) * SPOT_W, first_row = spot / (TILE_W / SPOT_W) * 16;
            const uint address = address_under(patch, first_row + lane % 16, first_w + lane / 16 * 8);
            uint4 pixels[SPOT_W / 16];
            EACH(i, SPOT_W / 16) {
                local ushort *row = gradients + (first_row + lane / 16 * 8 + lane % 8) * PITCH(TILE_W) + first_w + 16 * i + lane / 8 % 2 * 8;
                pixels[i] = HAS_BLOCK(tile.w + first_w + 16 * i, Q) ? load_transposed(LOCAL_ADDRESS(row)) : 0;
            }
            EACH(block, SPOT_BLOCKS) {
                if (!HAS_BLOCK(at.w + first_w + 16 * block, W)) continue;
                EACH(r, OWN_ROWS) {
                    const uint4 columns = load_transposed(address + min(first_r + r, (uint)R - 1) * TAP_ROW_BYTES + 32 * block);
                    EACH(i, SPOT_W / 16) EACH(j, 2) {
                        const int eight = 2 * (block - i) + j;
                        if (IS_MET(eight)) mma(sums[r] + 4 * eight, pixels[i], j ? columns.hi : columns.lo);
                    }
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    local float (*products)[16 * BAND] = (local void *)(memory + warp_index() * PRODUCTS_BYTES);
    EACH(r, OWN_ROWS) {
        meet_warp();
        EACH(i, 8 * BAND) if (IS_MET(i / 4)) products[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[r][i];
        meet_warp();
        for (int s = lane; s < S && first_r + r < R; s += 32) {
            float total = 0;
            EACH(q, 16) total += products[q][q + LEAD + s * DILATION_W];
            shares[sharer][first_r + r][s] = total;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = get_local_id(0); i < R * S; i += GROUP_SIZE) {
        float total = 0;
        EACH(other, SHARERS) total += shares[other][i / S][i % S];
        Site site = site_at(sizes, g, 0, 0, 0, i / S, i % S);
        site.out += walker * SPLIT_STRIDE;
        store_one(EPILOGUE_ARGUMENTS, site, total);
    }
}

#endif
