// The products of product.h on the tensor cores of Ampere and later, for 16-bit and int8 operands.
//
// Tile   A work-group owns TILE_ROWS x TILE_COLUMNS sums, and a warp WARP_ROWS x WARP_COLUMNS of them.
// Flow   global -(copies of 16 bytes)-> a ring of STAGES slices of 64 bytes of terms -(ldmatrix, mma)-> registers.
// Slices keep the operand's fastest axis. Their chunks of 16 bytes are swizzled, so that a matrix meets every bank once.
//        Where a tap has several WHOLE_SLICES, addresses and borders are worked out once for all of them.
//
// Invariants
//   - Copies yield 0 outside a tensor, so the main loop has no edge cases.
#define ROW_BLOCKS (WARP_ROWS / 16)
#define ROW_BLOCK_PITCH 16
#include "places.h"
#include "warp_results.h"

#define CHUNK (16 / (int)sizeof(operand_t))
#define TILE_DEPTH (4 * CHUNK)
#define A_BYTES (64 * TILE_ROWS)
#define STAGE_BYTES (A_BYTES + 64 * TILE_COLUMNS)
#define MOST_TURNS (4 * (TILE_ROWS > TILE_COLUMNS ? TILE_ROWS : TILE_COLUMNS) / GROUP_SIZE)

// All but the data is known at compile time.
typedef struct { global const operand_t *data; bool is_a, along_depth, bordered; uint tile; index_t channel_stride; } Operand;

INLINE uint byte_in_slice(Operand operand, uint outer, uint term) {
    if (operand.along_depth) return outer * 64 + (term / CHUNK ^ outer / 2 % 4) * 16;
    return term * 2 * operand.tile + (outer / 8 ^ term % 8) * 16;
}

// A work-item copies at one term of a slice, and one row or column for each turn.
INLINE uint own_term(Operand operand) {
    const uint member = get_local_id(0);
    return operand.along_depth ? member % 4 * CHUNK : member / (GROUP_SIZE / TILE_DEPTH);
}

INLINE uint own_outer(Operand operand, uint turn) {
    const uint member = get_local_id(0), sharers = GROUP_SIZE / TILE_DEPTH;
    return operand.along_depth ? (turn * GROUP_SIZE + member) / 4 : (turn * sharers + member % sharers) * CHUNK;
}
#define EACH_TURN(turn, operand) EACH(turn, 4 * operand.tile / GROUP_SIZE)

typedef struct { Place outer[MOST_TURNS]; global const operand_t *from[MOST_TURNS]; bool inside[MOST_TURNS]; } Copies;

INLINE void aim(Copies *copies, Operand operand, Job job, index_t first, const Sizes sizes) {
    const Place depth = depth_place(sizes, job, operand.is_a, first + (int)own_term(operand));
    EACH_TURN(turn, operand) {
        copies->from[turn] = operand.data + (copies->outer[turn].position + depth.position);
        copies->inside[turn] = IS_READ(operand, copies->outer[turn], depth);
    }
}

// Leaves the copies aimed at the same tap's next slice.
INLINE void start_slice(local uchar *slice, Operand operand, Copies *copies) {
    EACH_TURN(turn, operand) {
        start_copy(slice + byte_in_slice(operand, own_outer(operand, turn), own_term(operand)), copies->from[turn], 16, copies->inside[turn]);
        copies->from[turn] += TILE_DEPTH * operand.channel_stride;
    }
}

// 16 rows or columns by half a slice. The matrices of A go down first, and those of B along the depth.
INLINE uint4 load_fragment(uint slice, Operand operand, uint first, uint second_half) {
    const uint lane = get_local_id(0) % 32, minor = lane / 8 % 2, major = lane / 16;
    const uint outer = first + 8 * (operand.is_a ? minor : major), term = (2 * second_half + (operand.is_a ? major : minor)) * CHUNK;
    return load_matrices(slice + byte_in_slice(operand, outer + lane % 8 * operand.along_depth, term + lane % 8 * !operand.along_depth),
                         !operand.along_depth);
}

KERNEL product_mma(global const operand_t *restrict a, global const operand_t *restrict b, EPILOGUE_PARAMETERS) {
    local uchar ring[STAGES * STAGE_BYTES] __attribute__((aligned(128)));
    const Operand left = {a, true, A_ALONG_DEPTH, A_BORDERED, TILE_ROWS, A_STRIDE_2};
    const Operand right = {b, false, B_ALONG_DEPTH, B_BORDERED, TILE_COLUMNS, B_STRIDE_2};
    const uint warp = get_local_id(0) / 32, across = TILE_COLUMNS / WARP_COLUMNS;
    const uint row = warp / across * WARP_ROWS, column = warp % across * WARP_COLUMNS;
    const Job job = job_at(sizes, get_group_id(0));
    Copies rows, columns;
    EACH_TURN(turn, left) rows.outer[turn] = outer_place(sizes, job, true, own_outer(left, turn), A_ALONG_DEPTH ? 1 : CHUNK);
    EACH_TURN(turn, right) columns.outer[turn] = outer_place(sizes, job, false, own_outer(right, turn), B_ALONG_DEPTH ? 1 : CHUNK);
    index_t aimed_until = job.first;
#define START_STAGE(offset, first)                                                                       \
    if (!WHOLE_SLICES || first >= aimed_until) {                                                         \
        aim(&rows, left, job, first, sizes), aim(&columns, right, job, first, sizes);                    \
        aimed_until = ((first) / C_PADDED + 1) * C_PADDED;                                               \
    }                                                                                                    \
    start_slice(ring + (offset), left, &rows);                                                           \
    start_slice(ring + (offset) + A_BYTES, right, &columns);                                             \
    COMMIT_COPIES()
    ROLLED for (int stage = 0; stage < STAGES; stage++) { START_STAGE(stage * STAGE_BYTES, job.first + stage * TILE_DEPTH); }

    sum_t sums[ROW_BLOCKS][SUMS];
    start_tile(sums, job, job.row + row, job.column + column, EPILOGUE_ARGUMENTS);
    // Each half of a slice is loaded while the one before is multiplied.
    uint4 of_a[2][ROW_BLOCKS], of_b[2][WARP_COLUMNS / 16];
#define LOAD_HALF(second)                                                                                \
    EACH(i, ROW_BLOCKS) of_a[second][i] = load_fragment(LOCAL_ADDRESS(ring) + ready, left, row + 16 * i, second); \
    EACH(j, WARP_COLUMNS / 16) of_b[second][j] = load_fragment(LOCAL_ADDRESS(ring) + ready + A_BYTES, right, column + 16 * j, second)
#define MULTIPLY_HALF(second) \
    EACH(i, ROW_BLOCKS) EACH(j, WARP_COLUMNS / 8) mma(sums[i] + 4 * j, of_a[second][i], j % 2 ? of_b[second][j / 2].hi : of_b[second][j / 2].lo)
    uint ready = 0;
    WAIT_FOR_COPIES(STAGES - 1);
    barrier(CLK_LOCAL_MEM_FENCE);
    LOAD_HALF(0);
    ROLLED for (index_t first = job.first; first < job.last; first += TILE_DEPTH) {
        LOAD_HALF(1);
        MULTIPLY_HALF(0);
        const uint spent = ready;  // behind the barrier, all warps hold the rest of this slice in registers
        ready = ready == (STAGES - 1) * STAGE_BYTES ? 0 : ready + STAGE_BYTES;
        WAIT_FOR_COPIES(STAGES - 2);
        barrier(CLK_LOCAL_MEM_FENCE);
        LOAD_HALF(0);
        START_STAGE(spent, first + STAGES * TILE_DEPTH);
        MULTIPLY_HALF(1);
    }
    WAIT_FOR_COPIES(0);
    store_tile(sums, job, job.row + row, job.column + column, EPILOGUE_ARGUMENTS);
}
