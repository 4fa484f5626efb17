// The products of product.h on a GPU, in plain OpenCL C.
//
// Tile   A work-group owns TILE_ROWS x TILE_COLUMNS sums; a work-item, ITEM_ROWS x ITEM_COLUMNS, in blocks of 4 x 4.
// Flow   global -(fetch)-> private -(stash)-> local, TILE_DEPTH at a time -> private sums -(store_result)-> global.
//        The next slice is fetched while this one is multiplied. Neighbouring work-items fetch along the operand's
//        fastest axis, A_LANES or B_LANES elements each.
// Table  Splitting an index into digits is slow, so the Places along the depth are worked out once for the group,
//        TABLE at a time.
//
// Invariants
//   - Fetches yield 0 outside the tensor, so the main loop has no edge cases.
//   - No sum runs over more than BLOCK_DEPTH terms before it joins the totals.
#include "places.h"

#define TABLE 64
#define ACROSS (TILE_COLUMNS / ITEM_COLUMNS)
#define DOWN (TILE_ROWS / ITEM_ROWS)
#if ACROSS * DOWN != GROUP_SIZE || TABLE % TILE_DEPTH != 0
#error "the work-items' blocks must cover the tile, and slices must fill the table"
#endif

typedef VECTOR(sum_t, 4) quad_t;

// Turn j of work-item `member` takes the run that starts at OUTER_INDEX and DEPTH_INDEX of the slice.
#define RUNS(name, tile) ((tile) * TILE_DEPTH / name##_LANES)
#define TURNS(name, tile) CEIL_DIV(RUNS(name, tile), GROUP_SIZE)
#define START(name, j) ((member + (j) * GROUP_SIZE) * name##_LANES)
#define OUTER_INDEX(name, tile, j) (name##_ALONG_DEPTH ? START(name, j) / TILE_DEPTH : START(name, j) % (tile))
#define DEPTH_INDEX(name, tile, j) (name##_ALONG_DEPTH ? START(name, j) % TILE_DEPTH : START(name, j) / (tile))
#define EACH_TURN(name, tile, j)                            \
    UNROLL for (int j = 0; j < TURNS(name, tile); j++)      \
        if (RUNS(name, tile) % GROUP_SIZE == 0 || member + j * GROUP_SIZE < RUNS(name, tile))

#define DEFINE_LOADER(name, tile)                                                                                  \
    typedef VECTOR(STORED(OPERAND_TYPE), name##_LANES) name##_run_t;                                               \
    typedef struct { Place outer[TURNS(name, tile)]; name##_run_t runs[TURNS(name, tile)]; } name##_Loader;        \
                                                                                                                   \
    INLINE void name##_fetch(name##_Loader *loader, global const operand_t *operand, local const Place *table,     \
                             uint member, const Sizes sizes) {                                                     \
        EACH_TURN(name, tile, j) {                                                                                 \
            const Place outer = loader->outer[j], depth = table[DEPTH_INDEX(name, tile, j)];                       \
            loader->runs[j] = 0;                                                                                   \
            if (IS_INSIDE(1, name##_BORDERED, outer.d + depth.d, outer.h + depth.h, outer.w + depth.w))            \
                loader->runs[j] = *(global const name##_run_t *)(operand + (outer.position + depth.position));     \
        }                                                                                                          \
    }                                                                                                              \
                                                                                                                   \
    INLINE void name##_stash(const name##_Loader *loader, local sum_t (*slice)[(tile) + 4], uint member) {         \
        EACH_TURN(name, tile, j) {                                                                                 \
            const VECTOR(sum_t, name##_LANES) run = WIDEN(OPERAND_TYPE, sum_t, name##_LANES, loader->runs[j]);     \
            local sum_t *first = &slice[DEPTH_INDEX(name, tile, j)][OUTER_INDEX(name, tile, j)];                   \
            sum_t lanes[name##_LANES];                                                                             \
            VSTORE(name##_LANES, run, lanes);                                                                      \
            if (name##_ALONG_DEPTH) UNROLL for (int i = 0; i < name##_LANES; i++) first[i * ((tile) + 4)] = lanes[i]; \
            else ALIGNED(local, sum_t, name##_LANES, first) = run;                                                 \
        }                                                                                                          \
    }
DEFINE_LOADER(A, TILE_ROWS)
DEFINE_LOADER(B, TILE_COLUMNS)

INLINE void fill_tables(local Place *a_table, local Place *b_table, Job job, index_t first, const Sizes sizes) {
    for (int i = get_local_id(0); i < TABLE; i += GROUP_SIZE) {
        a_table[i] = depth_place(sizes, job, true, first + i);
        b_table[i] = depth_place(sizes, job, false, first + i);
    }
}

#define EACH_QUAD(i, j) UNROLL for (int i = 0; i < ITEM_ROWS; i++) UNROLL for (int j = 0; j < ITEM_COLUMNS / 4; j++)

KERNEL product_tiles(global const operand_t *restrict a, global const operand_t *restrict b, EPILOGUE_PARAMETERS) {
    local sum_t a_slices[2][TILE_DEPTH][TILE_ROWS + 4] __attribute__((aligned(32)));  // + 4 spreads the banks
    local sum_t b_slices[2][TILE_DEPTH][TILE_COLUMNS + 4] __attribute__((aligned(32)));
    local Place a_table[2 * TABLE], b_table[2 * TABLE];
    const uint member = get_local_id(0), row = member / ACROSS * 4, column = member % ACROSS * 4;
    const Job job = job_at(sizes, get_group_id(0));

    A_Loader a_loader;
    B_Loader b_loader;
    EACH_TURN(A, TILE_ROWS, j) a_loader.outer[j] =
        outer_place(sizes, job, true, OUTER_INDEX(A, TILE_ROWS, j), A_ALONG_DEPTH ? 1 : A_LANES);
    EACH_TURN(B, TILE_COLUMNS, j) b_loader.outer[j] =
        outer_place(sizes, job, false, OUTER_INDEX(B, TILE_COLUMNS, j), B_ALONG_DEPTH ? 1 : B_LANES);
    fill_tables(a_table, b_table, job, job.first, sizes);
    barrier(CLK_LOCAL_MEM_FENCE);
    A_fetch(&a_loader, a, a_table, member, sizes);
    B_fetch(&b_loader, b, b_table, member, sizes);

    quad_t sums[ITEM_ROWS][ITEM_COLUMNS / 4], totals[ITEM_ROWS][ITEM_COLUMNS / 4];
    EACH_QUAD(i, j) sums[i][j] = totals[i][j] = 0;
    for (uint done = 0; (index_t)done < job.last - job.first; done += TILE_DEPTH) {
        const uint side = done / TILE_DEPTH % 2, next = (done + TILE_DEPTH) % (2 * TABLE);
        A_stash(&a_loader, a_slices[side], member);
        B_stash(&b_loader, b_slices[side], member);
        if (next % TABLE == 0) fill_tables(a_table + next, b_table + next, job, job.first + done + TILE_DEPTH, sizes);
        barrier(CLK_LOCAL_MEM_FENCE);
        A_fetch(&a_loader, a, a_table + next, member, sizes);
        B_fetch(&b_loader, b, b_table + next, member, sizes);

        UNROLL for (int depth = 0; depth < TILE_DEPTH; depth++) {
            sum_t left[ITEM_ROWS];
            UNROLL for (int i = 0; i < ITEM_ROWS; i += 4)
                vstore4(ALIGNED(local, sum_t, 4, &a_slices[side][depth][row + i * DOWN]), 0, left + i);
            EACH_QUAD(i, j) {
                const quad_t right = ALIGNED(local, sum_t, 4, &b_slices[side][depth][column + 4 * j * ACROSS]);
                sums[i][j] = MULTIPLY_ADD((quad_t)left[i], right, sums[i][j]);
            }
        }
        if (LONG_SUMS && (done + TILE_DEPTH) % BLOCK_DEPTH == 0) EACH_QUAD(i, j) totals[i][j] += sums[i][j], sums[i][j] = 0;
    }
    if (LONG_SUMS) EACH_QUAD(i, j) sums[i][j] += totals[i][j];

    Target columns[ITEM_COLUMNS / OUT_LANES];
    UNROLL for (int j = 0; j < ITEM_COLUMNS; j += OUT_LANES)
        columns[j / OUT_LANES] = column_target(sizes, job, job.column + column + j / 4 * 4 * ACROSS + j % 4);
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
        const Target target = row_target(sizes, job, job.row + row + i / 4 * 4 * DOWN + i % 4);
        sum_t lanes[ITEM_COLUMNS];
        UNROLL for (int j = 0; j < ITEM_COLUMNS / 4; j++) vstore4(sums[i][j], j, lanes);
        UNROLL for (int j = 0; j < ITEM_COLUMNS / OUT_LANES; j++)
            if (target.count && columns[j].count)
                store_result(EPILOGUE_ARGUMENTS, site_add(target.site, columns[j].site), COLUMN_STEP(job), OUT_LANES,
                             VLOAD(OUT_LANES, lanes + j * OUT_LANES));
    }
}
