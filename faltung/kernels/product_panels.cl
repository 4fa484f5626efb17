// The products of product.h on a CPU. A work-group is one work-item, and local memory is its share of the cache.
//
// Tile   A work-item owns TILE_ROWS x TILE_COLUMNS sums, at most PANEL_ROWS x PANEL_COLUMNS. Registers hold
//        STRIP_ROWS x STRIP_VECTORS vectors of them.
// Flow   For each TILE_DEPTH terms, all rows of A are packed into a panel. Then one strip of B's columns at a time is
//        packed, and stays in the first-level cache while the panel passes it.
// Packs  Operands are read in vectors along their fastest axis. A stays that way round, since it is used one element
//        at a time; B is turned if need be.
//
// Invariants
//   - A vector load may take in elements that are masked off, but never leaves the tensor's span.
//   - Registers sum TILE_DEPTH terms at most, so long sums are taken in two levels.
#include "lines.h"
#include "places.h"

#define STRIP_COLUMNS (STRIP_VECTORS * LANES)
#define LONGER(a, b) ((a) > (b) ? (a) : (b))
#define MOST_PLACES LONGER(TILE_DEPTH, LONGER(PANEL_ROWS, PANEL_COLUMNS))
#if PANEL_ROWS % LANES != 0 || PANEL_ROWS % STRIP_ROWS != 0 || PANEL_COLUMNS % STRIP_COLUMNS != 0 || TILE_DEPTH % LANES != 0
#error "panels must hold whole strips and whole vectors"
#endif

// Places along one axis. A vector of them is `adjacent` if one load takes all its elements.
typedef struct {
    index_t position[MOST_PLACES];
    int d[MOST_PLACES], h[MOST_PLACES], w[MOST_PLACES];
    bool adjacent[MOST_PLACES / LANES];
} Places;

typedef struct { global const operand_t *data; index_t lowest, end; bool bordered; } Operand;

// The Places of `count` rows or columns, or terms from `first` on, and of those that fill the last vector.
INLINE void list_places(Places *places, Job job, bool of_a, bool along_depth, index_t first, int count, const Sizes sizes) {
    for (int i = 0; i < CEIL_DIV(count, LANES) * LANES; i++) {
        const Place place = along_depth ? depth_place(sizes, job, of_a, first + i) : outer_place(sizes, job, of_a, i, 1);
        places->position[i] = place.position, places->d[i] = place.d, places->h[i] = place.h, places->w[i] = place.w;
        const bool follows = i >= count || place.position == places->position[i - i % LANES] + i % LANES;
        places->adjacent[i / LANES] = follows && (i % LANES == 0 || places->adjacent[i / LANES]);
    }
}

// The elements at indices i to i + LANES - 1 of one axis, and j of the other.
INLINE sums_t load_run(Operand operand, const Places *along, int i, const Places *other, int j, const Sizes sizes) {
    const VECTOR(int, LANES) inside = IS_INSIDE(LANES, operand.bordered, VLOAD(LANES, along->d + i) + other->d[j],
                                                VLOAD(LANES, along->h + i) + other->h[j], VLOAD(LANES, along->w + i) + other->w[j]);
    const index_t first = along->position[i] + other->position[j];
    sums_t run;
    if (along->adjacent[i / LANES] && first >= operand.lowest && first + LANES <= operand.end) {
        run = READ(OPERAND_TYPE, sum_t, LANES, operand.data + first);
    } else {
        index_t positions[LANES];
        operand_t lanes[LANES];
        const VECTOR(INDEX, LANES) lowest = operand.lowest, highest = operand.end - 1;
        VSTORE(LANES, clamp(VLOAD(LANES, along->position + i) + other->position[j], lowest, highest), positions);
        UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = operand.data[positions[lane]];
        run = READ(OPERAND_TYPE, sum_t, LANES, lanes);
    }
    return MASKED(LANES, inside, run);
}

#define PANEL_INDEX(row, term) (A_ALONG_DEPTH ? (row) * TILE_DEPTH + (term) : (term) * PANEL_ROWS + (row))

INLINE void pack_panel(local sum_t *panel, Operand a, const Places *rows, int row_count, const Places *terms,
                       int term_count, const Sizes sizes) {
    for (int j = 0; j < (A_ALONG_DEPTH ? row_count : term_count); j++)
        for (int i = 0; i < (A_ALONG_DEPTH ? term_count : row_count); i += LANES)
            if (A_ALONG_DEPTH) ALIGNED(local, sum_t, LANES, panel + PANEL_INDEX(j, i)) = load_run(a, terms, i, rows, j, sizes);
            else ALIGNED(local, sum_t, LANES, panel + PANEL_INDEX(i, j)) = load_run(a, rows, i, terms, j, sizes);
}

INLINE void pack_strip(local sums_t (*strip)[STRIP_VECTORS], Operand b, const Places *columns, int first,
                       const Places *terms, int term_count, const Sizes sizes) {
#if B_ALONG_DEPTH
    for (int v = 0; v < STRIP_VECTORS; v++)
        for (int term = 0; term < term_count; term += LANES) {
            sums_t square[LANES];
            for (int i = 0; i < LANES; i++) square[i] = load_run(b, terms, term, columns, first + v * LANES + i, sizes);
            turn_sums(square);
            UNROLL for (int i = 0; i < LANES; i++) strip[term + i][v] = square[i];
        }
#else
    for (int term = 0; term < term_count; term++)
        for (int v = 0; v < STRIP_VECTORS; v++) strip[term][v] = load_run(b, columns, first + v * LANES, terms, term, sizes);
#endif
}

#define EACH_SUM(i, v) UNROLL for (int i = 0; i < STRIP_ROWS; i++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++)

INLINE void multiply(local sum_t *totals, bool is_first, local const sum_t *panel, local const sums_t (*strip)[STRIP_VECTORS],
                     int term_count) {
    sums_t sums[STRIP_ROWS][STRIP_VECTORS];
    EACH_SUM(i, v) sums[i][v] = 0;
    for (size_t term = 0; term < term_count; term++)
        EACH_SUM(i, v) sums[i][v] = MULTIPLY_ADD((sums_t)panel[PANEL_INDEX(i, term)], strip[term][v], sums[i][v]);
    if (!is_first) EACH_SUM(i, v) sums[i][v] += ALIGNED(local, sum_t, LANES, totals + i * PANEL_COLUMNS + v * LANES);
    EACH_SUM(i, v) ALIGNED(local, sum_t, LANES, totals + i * PANEL_COLUMNS + v * LANES) = sums[i][v];
}

INLINE void store_tile(local const sum_t *totals, Job job, int row_count, int column_count, EPILOGUE_PARAMETERS) {
    Target runs[PANEL_COLUMNS];
    int starts[PANEL_COLUMNS], run_count = 0;
    for (int column = 0; column < column_count;) {
        Target run = column_target(sizes, job, job.column + column);
        run.count = min(run.count, (index_t)min(LANES, column_count - column));
        if (run.count) runs[run_count] = run, starts[run_count++] = column;
        column += max(run.count, (index_t)1);
    }
    const Site step = COLUMN_STEP(job);
    for (int row = 0; row < row_count; row++) {
        const Target target = row_target(sizes, job, job.row + row);
        for (int i = 0; target.count && i < run_count; i++)
            store_result(EPILOGUE_ARGUMENTS, site_add(target.site, runs[i].site), step, runs[i].count,
                         VLOAD(LANES, totals + row * PANEL_COLUMNS + starts[i]));
    }
}

KERNEL product_panels(global const operand_t *restrict a, global const operand_t *restrict b, EPILOGUE_PARAMETERS) {
    local sum_t panel[PANEL_ROWS * TILE_DEPTH] __attribute__((aligned(128)));
    local sums_t strip[TILE_DEPTH][STRIP_VECTORS];
    local sum_t totals[PANEL_ROWS * PANEL_COLUMNS + LANES] __attribute__((aligned(128)));
    const Job job = job_at(sizes, get_group_id(0));
    const Operand left = {a, A_LOWEST, A_END, A_BORDERED}, right = {b, B_LOWEST, B_END, B_BORDERED};
    const int row_count = min((index_t)TILE_ROWS, EXTENT(ROW, job.part) - job.row);
    const int column_count = min((index_t)TILE_COLUMNS, EXTENT(COLUMN, job.part) - job.column);
    const int padded_rows = CEIL_DIV(row_count, STRIP_ROWS) * STRIP_ROWS;
    const int padded_columns = CEIL_DIV(column_count, STRIP_COLUMNS) * STRIP_COLUMNS;

    Places rows, columns, a_terms, b_terms;
    list_places(&rows, job, true, false, 0, padded_rows, sizes);
    list_places(&columns, job, false, false, 0, padded_columns, sizes);
    index_t first = job.first;
    do {  // at least once, which clears the totals of a job with no terms
        const int term_count = clamp(job.last - first, (index_t)0, (index_t)TILE_DEPTH);
        list_places(&a_terms, job, true, true, first, term_count, sizes);
        list_places(&b_terms, job, false, true, first, term_count, sizes);
        pack_panel(panel, left, &rows, padded_rows, &a_terms, term_count, sizes);
        for (int column = 0; column < padded_columns; column += STRIP_COLUMNS) {
            pack_strip(strip, right, &columns, column, &b_terms, term_count, sizes);
            for (int row = 0; row < padded_rows; row += STRIP_ROWS)
                multiply(totals + row * PANEL_COLUMNS + column, first == job.first, panel + PANEL_INDEX(row, 0), strip, term_count);
        }
        first += TILE_DEPTH;
    } while (first < job.last);
    store_tile(totals, job, row_count, column_count, EPILOGUE_ARGUMENTS);
}
