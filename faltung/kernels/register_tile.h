// The sums that a CPU keeps in registers: SLOTS runs of RUN rows each, by a strip of VECTORS vectors of filters.
//
// A row's terms are read one at a time, wherever they are, and spread over the lanes. A strip's lie packed.
#include "lines.h"
#include "windows.h"

#define SLOTS 6
#define STRIP (VECTORS * LANES)
#define EACH_SUM(i, j, v) EACH(i, SLOTS) EACH(j, RUN) EACH(v, VECTORS)

#if PREFETCHES
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define PREFETCH(address)
#endif

typedef struct { terms_t at[SLOTS][RUN][VECTORS]; } Tile;

INLINE void clear_tile(Tile *tile) { EACH_SUM(i, j, v) tile->at[i][j][v] = 0; }

// One term for every sum. `row_term` is an expression in i, the slot, and j, the row of its run.
#define ADD_TERM(tile, row_term, strip_terms)                                                            \
    do {                                                                                                 \
        terms_t right_[VECTORS];                                                                         \
        EACH(v, VECTORS) right_[v] = VLOAD(LANES, (strip_terms) + v * LANES);                            \
        EACH_SUM(i, j, v) tile.at[i][j][v] = fma((terms_t)(row_term), right_[v], tile.at[i][j][v]);      \
    } while (0)

// The rows lie `pitch` apart in the totals. `slots` gives the first of each run.
INLINE void add_to_totals(local sum_t *totals, const int *slots, int pitch, const Tile *tile, bool is_first) {
    EACH_SUM(i, j, v) {
        local sum_t *total = totals + slots[i] + j * pitch + v * LANES;
        const sums_t sums = CONVERT(sum_t, LANES)(tile->at[i][j][v]);
        ALIGNED(local, sum_t, LANES, total) = is_first ? sums : sums + ALIGNED(local, sum_t, LANES, total);
    }
}
