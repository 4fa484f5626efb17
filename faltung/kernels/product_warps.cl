// The products of product.h on tensor cores, for tiles that one warp holds. Fragments come straight from global memory,
// in any layout, so a small problem takes one launch and waits for memory once.
//
// Tile   A warp owns TILE_ROWS x TILE_COLUMNS sums. SHARERS warps own the same ones, take turns at AHEAD slices of 64 bytes
//        of terms, and at the end add up in a fixed order. Without sharers, each warp has a job of its own.
// Terms  A lane takes one chunk of 16 bytes from each of its rows and columns. That deals the terms otherwise than mma
//        numbers them, but alike in both operands. A chunk is one load if it is WHOLE, and else one for each element.
#define ROW_BLOCKS (TILE_ROWS / 16)
#define ROW_BLOCK_PITCH 16
#define WARP_COLUMNS TILE_COLUMNS
#include "places.h"
#include "warp_results.h"

#define CHUNK (16 / (int)sizeof(operand_t))
#define TILE_DEPTH (4 * CHUNK)

// All but the data is known at compile time. `in_rows`, a chunk's terms are pixels of one row of the image.
typedef struct { global const operand_t *data; bool is_a, is_whole, in_rows, bordered; int lines; index_t stride; } Operand;

#define OPERAND(name, data, is_a, tile) \
    ((Operand){data, is_a, name##_WHOLE, name##_IN_ROWS, name##_BORDERED, (tile) / 8, STRIDE(name, 5)})

INLINE void load_slice(uint4 *chunks, Operand operand, const Place *outer, Job job, index_t term, const Sizes sizes) {
    const Place first = depth_place(sizes, job, operand.is_a, term);
    uint words[8][4];
    EACH(i, operand.is_whole ? 0 : CHUNK) {
        Place depth = {first.position + i * STEP_W * operand.stride, first.d, first.h, first.w + i * STEP_W};
        if (i && !operand.in_rows) depth = depth_place(sizes, job, operand.is_a, term + i);
        EACH(line, operand.lines) {
            uint bits = 0;
            if (IS_READ(operand, outer[line], depth)) bits = operand.data[outer[line].position + depth.position] & (1 << 128 / CHUNK) - 1;
            words[line][i * 4 / CHUNK] = i * 4 % CHUNK ? words[line][i * 4 / CHUNK] | bits << i * 128 / CHUNK % 32 : bits;
        }
    }
    EACH(line, operand.lines) {
        chunks[line] = operand.is_whole ? (uint4)0 : (uint4)(words[line][0], words[line][1], words[line][2], words[line][3]);
        if (operand.is_whole && IS_READ(operand, outer[line], first))
            chunks[line] = ALIGNED(global const, uint, 4, operand.data + (outer[line].position + first.position));
    }
}

// Gives the first sharer the total.
INLINE void add_shares(sum_t sums[ROW_BLOCKS][SUMS], local VECTOR(sum_t, 4) (*shares)[ROW_BLOCKS * SUMS / 4][32], uint sharer) {
    const uint lane = get_local_id(0) % 32;
    if (sharer) EACH(i, ROW_BLOCKS) EACH(j, SUMS / 4) shares[sharer - 1][i * SUMS / 4 + j][lane] = vload4(j, sums[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!sharer) EACH(other, SHARERS - 1) EACH(i, ROW_BLOCKS) EACH(j, SUMS / 4)
        vstore4(vload4(j, sums[i]) + shares[other][i * SUMS / 4 + j][lane], j, sums[i]);
}

KERNEL product_warps(global const operand_t *restrict a, global const operand_t *restrict b, EPILOGUE_PARAMETERS) {
    const Operand left = OPERAND(A, a, true, TILE_ROWS), right = OPERAND(B, b, false, TILE_COLUMNS);
    const int lane = get_local_id(0) % 32, warp = warp_index(), sharer = warp % SHARERS;
    const index_t number = (index_t)get_group_id(0) * (GROUP_SIZE / 32 / SHARERS) + warp / SHARERS;
    if (SHARERS == 1 && number >= JOBS) return;
    const Job job = job_at(sizes, number);
    Place rows[TILE_ROWS / 8], columns[TILE_COLUMNS / 8];
    EACH(i, left.lines) rows[i] = outer_place(sizes, job, true, 8 * i + lane / 4, 1);
    EACH(j, right.lines) columns[j] = outer_place(sizes, job, false, 8 * j + lane / 4, 1);

    sum_t sums[ROW_BLOCKS][SUMS];
    EACH(i, ROW_BLOCKS) EACH(j, SUMS) sums[i][j] = 0;
    if (!sharer) start_tile(sums, job, job.row, job.column, EPILOGUE_ARGUMENTS);
    ROLLED for (index_t first = job.first + sharer * AHEAD * TILE_DEPTH; first < job.last; first += SHARERS * AHEAD * TILE_DEPTH) {
        uint4 of_a[AHEAD][TILE_ROWS / 8], of_b[AHEAD][TILE_COLUMNS / 8];
        EACH(slice, AHEAD) {
            load_slice(of_a[slice], left, rows, job, first + slice * TILE_DEPTH + lane % 4 * CHUNK, sizes);
            load_slice(of_b[slice], right, columns, job, first + slice * TILE_DEPTH + lane % 4 * CHUNK, sizes);
        }
        meet_warp();
        EACH(slice, AHEAD) EACH(i, ROW_BLOCKS) EACH(j, right.lines) {
            const uint4 upper = of_a[slice][2 * i], lower = of_a[slice][2 * i + 1];
            mma(sums[i] + 4 * j, (uint4)(upper.x, lower.x, upper.y, lower.y), of_b[slice][j].lo);
            mma(sums[i] + 4 * j, (uint4)(upper.z, lower.z, upper.w, lower.w), of_b[slice][j].hi);
        }
    }
#if SHARERS > 1
    local VECTOR(sum_t, 4) shares[SHARERS - 1][ROW_BLOCKS * SUMS / 4][32];
    add_shares(sums, shares, sharer);
#endif
    if (!sharer) store_tile(sums, job, job.row, job.column, EPILOGUE_ARGUMENTS);
}
