// The sums that a CPU keeps in registers: SLOTS runs of RUN rows each, by a strip of VECTORS vectors of filters.
//
// A row's terms are read one at a time, wherever they are, and spread over the lanes. A strip's lie packed.
#include "lines.h"
#include "windows.h"

#define STRIP (VECTORS * LANES)
#define EACH_SUM(i, j, v) EACH(i, SLOTS) EACH(j, RUN) EACH(v, VECTORS)

// Lines of memory that the next pass will read: runs of `length` bytes, in two nested series. Each step asks for a share.
typedef struct { size_t first; long pitch, outer_pitch; int length, count, outer_count, at, number, share; } Ahead;

INLINE Ahead ahead_of(size_t first, int size, long near, long pitch, long outer_pitch, int length, int count, int outer_count, int steps) {
    if (pitch == length * near) length *= count, pitch = outer_pitch, count = outer_count, outer_count = 1;
    length *= size;
    return (Ahead){first, pitch * size, outer_pitch * size, length, count, near == 1 ? outer_count : 0, 0, 0,
                   CEIL_DIV((length / 64 + 1) * count * outer_count, steps)};
}
#define AHEAD(name, tensor, position, rows, columns, channels, steps)                                    \
    (STRIDE(name, 2) == 1 ? ahead_of((size_t)(tensor + (position)), sizeof *tensor, 1, STRIDE(name, 5), STRIDE(name, 4), channels, columns, rows, steps) \
                          : ahead_of((size_t)(tensor + (position)), sizeof *tensor, STRIDE(name, 5), STRIDE(name, 4), STRIDE(name, 2), columns, rows, channels, steps))

INLINE void ask_ahead(Ahead *ahead) {
    for (int i = 0; READS_AHEAD && i < ahead->share && ahead->outer_count; i++) {
        PREFETCH(ahead->first + ahead->number * ahead->pitch + ahead->at);
        if ((ahead->at += 64) > ahead->length) ahead->at = 0, ahead->number++;
        if (ahead->number == ahead->count) ahead->number = 0, ahead->first += ahead->outer_pitch, ahead->outer_count--;
    }
}

typedef struct { terms_t at[SLOTS][RUN][VECTORS]; } Tile;

INLINE void clear_tile(Tile *tile) { EACH_SUM(i, j, v) tile->at[i][j][v] = 0; }

// With MEMBER_WIDTH, a vector holds several of the layer's groups, which have that many channels and filters each.
// This gives each lane channel c of its own group.
INLINE terms_t of_own_group(terms_t channels, uint c) {
#if MEMBER_WIDTH > 1
    term_t given[LANES], taken[LANES];  // PoCL does not make one instruction of shuffle()
    VSTORE(LANES, channels, given);
    EACH(i, LANES) taken[i] = given[i / MEMBER_WIDTH * MEMBER_WIDTH + c];
    return VLOAD(LANES, taken);
#else
    return channels;
#endif
}

// One term for every sum. `row_term` is an expression in the slot i, the row j of its run, and the vector v.
#define ADD_TERM(tile, row_term, strip_terms)                                                            \
    do {                                                                                                 \
        terms_t right_[VECTORS];                                                                         \
        EACH(v, VECTORS) right_[v] = VLOAD(LANES, (strip_terms) + v * LANES);                            \
        EACH_SUM(i, j, v) tile.at[i][j][v] = add_products((terms_t)(row_term), right_[v], tile.at[i][j][v]); \
    } while (0)

// The rows lie `pitch` apart in the totals. `slots` gives the first of each run.
INLINE void add_to_totals(local sum_t *totals, const int *slots, int pitch, const Tile *tile, bool is_first) {
    EACH_SUM(i, j, v) {
        local sum_t *total = totals + slots[i] + j * pitch + v * LANES;
        const sums_t sums = CONVERT(sum_t, LANES)(tile->at[i][j][v]);
        ALIGNED(local, sum_t, LANES, total) = is_first ? sums : sums + ALIGNED(local, sum_t, LANES, total);
    }
}
