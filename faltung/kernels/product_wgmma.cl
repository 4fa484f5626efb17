// The products of product.h on Hopper's tensor cores, for 16-bit and int8 operands.
//
// Tile   A work-group stays on its multiprocessor and takes jobs in turn. CONSUMERS warpgroups each own ROW_BLOCKS
//        blocks of 64 rows by TILE_COLUMNS sums.
// Flow   global -(copy engine, driven by one thread of the last warpgroup)-> a ring of STAGES slices of SLICE_TERMS
//        -(wgmma)-> registers -(shuffles, store_result)-> global. Copies run ahead into the next job.
// Maps   image (c, w, h, d, n) in im2col mode; weights (c, tap, k, g) or (k, tap, c, g); features (k, pixel, plane, g).
//        A 1x1 layer with its channels first has lines along rows instead: (w, channel, n, g).
// Planes float32 operands come as sums of bfloat16 planes, stacked along n and g. Each takes a stage: the largest, and
//        then the others from the smallest up. Only the products that are large enough to matter are formed.
//
// Invariants
//   - The copy engine yields 0 outside a tensor, so the main loop has no edge cases.
//   - Tensor cores truncate as they add. With FLUSH_STEPS, their sums join plain totals after that many slices.
#define ROW_BLOCKS (TILE_ROWS / 64 / CONSUMERS)
#define ROW_BLOCK_PITCH 64
#define WARP_COLUMNS TILE_COLUMNS
#include "hopper.h"
#include "warp_results.h"

#define A_BYTES (TILE_ROWS * SLICE_BYTES)
#define STAGE_BYTES (A_BYTES + TILE_COLUMNS * SLICE_BYTES)
#define PLANE_AT(turn) ((PLANES - (turn)) % PLANES)

typedef struct { uint memory, stage, parity; } Ring;

INLINE uint slice_of(Ring ring) { return ring.memory + ring.stage * STAGE_BYTES; }
INLINE uint filled(Ring ring, uint stage) { return ring.memory + STAGES * STAGE_BYTES + 16 * stage; }
INLINE uint emptied(Ring ring, uint stage) { return filled(ring, stage) + 8; }
INLINE void advance(Ring *ring) { if (++ring->stage == STAGES) ring->stage = 0, ring->parity ^= 1; }

typedef struct { index_t pixel, tap, filter; int plane; } Indices;

INLINE void copy_image(Copy copy, bool along_depth, Indices at, Part part, const Sizes sizes) {
    const Digits pixel = pixel_digits(sizes, at.pixel);
    const Digits tap = tap_in_image(sizes, part, tap_digits(sizes, part, at.tap));
    const int3 corner = {CORNER_D, CORNER_H, CORNER_W};
    const int n = (STACKS_GROUPS ? at.plane * G + part.group : at.plane) * N + pixel.lead;
    copy_patches(copy, MAP_RANK, n, STACKS_GROUPS ? tap.lead : part.group * C + tap.lead,
                 corner + (int3)(pixel.d * STEP_D, pixel.h * STEP_H, pixel.w * STEP_W), (int3)(tap.d, tap.h, tap.w) - corner);
}

INLINE void copy_weights(Copy copy, bool along_depth, Indices at, Part part, const Sizes sizes) {
    const Digits tap = tap_in_weights(sizes, part, tap_digits(sizes, part, at.tap));
    copy_box(copy, along_depth ? tap.lead : at.filter, (tap.d * R + tap.h) * S + tap.w,
             along_depth ? at.filter : tap.lead, at.plane * G + part.group);
}

INLINE void copy_features(Copy copy, bool along_depth, Indices at, Part part, const Sizes sizes) {
    copy_box(copy, at.filter, at.pixel, at.plane, part.group);
}

INLINE void copy_rows(Copy copy, index_t pixel, index_t channel, Part part, const Sizes sizes) {
    const Digits at = pixel_digits(sizes, pixel);
    copy_box(copy, at.w, channel, at.lead, part.group);
}
#define copy_image_rows(copy, along_depth, at, part, sizes) copy_rows(copy, at.pixel, at.tap, part, sizes)
#define copy_features_rows(copy, along_depth, at, part, sizes) copy_rows(copy, at.pixel, at.filter, part, sizes)

// An operand whose lines run along the depth comes in one box, and another in one for each 64 rows or columns.
#define COPY_OPERAND(name, copy, axis, start, tile, term, number)                                        \
    UNROLL for (int i = 0; i < (tile); i += name##_ALONG_DEPTH ? (tile) : 64) {                          \
        Indices at;                                                                                      \
        at.axis = start + i, at.DEPTH = term, at.plane = number;                                         \
        const Copy box = {copy.to + i * SLICE_BYTES, copy.barrier, copy.map};                            \
        JOIN(copy_, name##_TENSOR)(box, name##_ALONG_DEPTH, at, job.part, sizes);                        \
    }

INLINE void produce(Ring ring, global const uchar *maps, const Sizes sizes) {
    for (index_t number = get_group_id(0); number < JOBS; number += GROUPS) {
        const Job job = job_at(sizes, number);
        ROLLED for (index_t term = job.first; term < job.last; term += SLICE_TERMS)
            ROLLED for (int turn = 0; turn < PLANES; turn++) {
                const Copy a = {slice_of(ring), filled(ring, ring.stage), maps};
                const Copy b = {a.to + A_BYTES, a.barrier, maps + MAP_BYTES};
                barrier_wait(emptied(ring, ring.stage), ring.parity ^ 1);
                barrier_expect(a.barrier, STAGE_BYTES);
                COPY_OPERAND(A, a, ROW, job.row, TILE_ROWS, term, PLANE_AT(turn))
                COPY_OPERAND(B, b, COLUMN, job.column, TILE_COLUMNS, term, PLANE_AT(turn))
                advance(&ring);
            }
    }
}

#define EACH_SUM(i, j) UNROLL for (int i = 0; i < ROW_BLOCKS; i++) UNROLL for (int j = 0; j < SUMS; j++)

// A block's columns may take more than one instruction, whose sums start at sums[i] + j / 2.
#define EACH_INSTRUCTION(i, j) \
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) UNROLL for (int j = 0; j < TILE_COLUMNS; j += WGMMA_COLUMNS)

INLINE void add_product(sum_t sums[ROW_BLOCKS][SUMS], Ring of_a, Ring of_b, uint warpgroup) {
    const uint a = slice_of(of_a) + warpgroup * ROW_BLOCKS * BLOCK_BYTES, b = slice_of(of_b) + A_BYTES;
    EACH(part, SLICE_BYTES / 32)
        EACH_INSTRUCTION(i, j)
            WGMMA(sums[i] + j / 2, operand_at(a, A_ALONG_DEPTH, 64 * i, part), operand_at(b, B_ALONG_DEPTH, j, part),
                  A_ALONG_DEPTH, B_ALONG_DEPTH);
}

// Adds the products of the next `steps` slices of the ring. A stage is given back once the products after its own have begun.
INLINE void multiply(sum_t sums[ROW_BLOCKS][SUMS], Ring *ring, int steps, uint warpgroup) {
    const bool speaks_for_warp = get_local_id(0) % 32 == 0;
    uint previous = 0;
    EACH_INSTRUCTION(i, j) WGMMA_PIN(sums[i] + j / 2);
    ROLLED for (int step = 0; step < steps; step++) {
        const Ring largest = *ring;
        barrier_wait(filled(*ring, ring->stage), ring->parity);
        advance(ring);
        UNROLL for (int turn = 1; turn <= PLANES; turn++) {
            const Ring current = turn < PLANES ? *ring : largest;
            if (turn < PLANES) barrier_wait(filled(*ring, ring->stage), ring->parity), advance(ring);
            WGMMA_BEGIN();
            if (PLANES == 3 && turn == 2) add_product(sums, current, current, warpgroup);
            if (turn < PLANES) add_product(sums, largest, current, warpgroup);
            add_product(sums, current, largest, warpgroup);
            WGMMA_COMMIT();
            WGMMA_WAIT(1);
            if ((step || turn > 1) && speaks_for_warp) barrier_arrive(emptied(*ring, previous));
            previous = current.stage;
        }
    }
    WGMMA_WAIT(0);
    EACH_INSTRUCTION(i, j) WGMMA_PIN(sums[i] + j / 2);
    if (steps > 0 && speaks_for_warp) barrier_arrive(emptied(*ring, previous));
}

// Where all jobs have the same columns, a compiler that knew it would load their biases once, and spill them.
#define FIRST_COLUMN(job) (HAS_EPILOGUE ? (index_t)from_first_lane(job.column) : job.column)

INLINE void consume(Ring ring, uint warpgroup, EPILOGUE_PARAMETERS) {
    for (index_t number = get_group_id(0); number < JOBS; number += GROUPS) {
        const Job job = job_at(sizes, number);
        const int steps = CEIL_DIV(job.last - job.first, SLICE_TERMS);
        const index_t first_row = job.row + warpgroup * ROW_BLOCKS * 64 + get_local_id(0) % WARPGROUP / 32 * 16;
        sum_t totals[ROW_BLOCKS][SUMS];
        start_tile(totals, job, first_row, FIRST_COLUMN(job), EPILOGUE_ARGUMENTS);
#if FLUSH_STEPS
        for (int done = 0; done < steps; done += FLUSH_STEPS) {
            float sums[ROW_BLOCKS][SUMS];
            EACH_SUM(i, j) sums[i][j] = 0;
            multiply(sums, &ring, min(steps - done, FLUSH_STEPS), warpgroup);
            EACH_SUM(i, j) totals[i][j] += sums[i][j];
        }
#else
        multiply(totals, &ring, steps, warpgroup);
#endif
        store_tile(totals, job, first_row, FIRST_COLUMN(job), EPILOGUE_ARGUMENTS);
    }
}

KERNEL product_wgmma(global const operand_t *a, global const operand_t *b, global const uint4 *templates,
                     global uchar *all_maps, EPILOGUE_PARAMETERS) {
    local uchar memory[STAGES * (STAGE_BYTES + 16)] __attribute__((aligned(1024)));
    const Ring ring = {LOCAL_ADDRESS(memory), 0, 0};
    global uchar *maps = all_maps + get_group_id(0) * 2 * MAP_BYTES;
    const bool is_producer = get_local_id(0) == CONSUMERS * WARPGROUP;
    if (is_producer) {
        if ((global const uchar *)templates != all_maps) {
            uint4 words[2 * MAP_BYTES / 16];
            UNROLL for (int i = 0; i < 2 * MAP_BYTES / 16; i++) words[i] = templates[i];
            UNROLL for (int i = 0; i < 2 * MAP_BYTES / 16; i++) ((global uint4 *)maps)[i] = words[i];
        }
        set_map_address(maps, a + A_OFFSET);
        set_map_address(maps + MAP_BYTES, b + B_OFFSET);
        publish_maps(maps, 2);
    } else if (get_local_id(0) < STAGES) {
        barrier_init(filled(ring, get_local_id(0)), 1);
        barrier_init(emptied(ring, get_local_id(0)), 4 * CONSUMERS);
        show_to_copy_engine();
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const uint warpgroup = warp_index() / 4;
    if (warpgroup == CONSUMERS) {
#ifdef CONSUMER_REGISTERS
        RELEASE_REGISTERS(PRODUCER_REGISTERS);
#endif
        if (is_producer) produce(ring, maps, sizes);
    } else {
#ifdef CONSUMER_REGISTERS
        CLAIM_REGISTERS(CONSUMER_REGISTERS);
#endif
        consume(ring, warpgroup, EPILOGUE_ARGUMENTS);
    }
}
