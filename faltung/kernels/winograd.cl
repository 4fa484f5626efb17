// Winograd's transforms on a GPU.
//
// Tile   A work-item owns one block for each of OUT_LANES neighbours along the axis ALONG. SHARERS neighbouring
//        work-items take neighbouring runs of it, whatever the order of the walk. BY_COLUMNS, it owns one column of the
//        block instead, so that neighbours store a row of the result together.
#include "planes.h"
#include "transforms.h"
#include "walk.h"

DEFINE_COMBINATION(combine, sum_t, sums_t, !BY_COLUMNS)
#if PLANES > 1
DEFINE_PLANE_STORE(store_planes, OUT_LANES)
#endif

INLINE Run value_in_block(Run run, bool of_points, int i, int j, int columns, const Sizes sizes) {
    if (of_points) {
        run.at[0] += (i * columns + j) * G;
    } else {
        run.at[4] = IN_IMAGE(H, run.at[4], i), run.at[5] = IN_IMAGE(W, run.at[5], j);
        if (!within(run.at[4], H) | !within(run.at[5], W)) run.count = 0;
    }
    return run;
}

INLINE sums_t load(global const STORED(SOURCE_TYPE) *source, Run run, const Sizes sizes) {
    global const STORED(SOURCE_TYPE) *first = source + RUN_POSITION(SOURCE, run);
    STORED(SOURCE_TYPE) lanes[OUT_LANES] = {0};
    if (SOURCE_ALIGNED && run.count) VSTORE(OUT_LANES, LOAD_ALIGNED(SOURCE_TYPE, OUT_LANES, first), lanes);
    else if (!SOURCE_ALIGNED) EACH(i, OUT_LANES) if (i < run.count) lanes[i] = first[i * STRIDE(SOURCE, ALONG)];
    return READ(SOURCE_TYPE, sum_t, OUT_LANES, lanes);
}

INLINE void store(EPILOGUE_PARAMETERS, Run run, sums_t sums) {
#if PLANES > 1
    store_planes(sums, out + RUN_POSITION(OUT, run), sizes);
#else
    store_run_along(EPILOGUE_ARGUMENTS, run, ALONG, sums);
#endif
}

KERNEL winograd(global const STORED(SOURCE_TYPE) *restrict source, EPILOGUE_PARAMETERS) {
    const sum_t down[TO_H][FROM_H] = MATRIX_H, across[TO_W][FROM_W] = MATRIX_W;
    Run block = run_at(sizes, work_item() / SHARERS, 1);
    block.at[ALONG] = (block.at[ALONG] * SHARERS + work_item() % SHARERS) * OUT_LANES;
    if (!block.count || block.at[ALONG] >= LENGTH) return;
    block.count = min((index_t)OUT_LANES, LENGTH - block.at[ALONG]);
    int own_column = 0;
    if (BY_COLUMNS) {
        own_column = block.at[5] / GAP_W % STEP_W;
        block.at[5] = block.at[5] / (GAP_W * STEP_W) * GAP_W + block.at[5] % GAP_W;
    }

    sums_t values[FROM_H][FROM_W];
    EACH(i, FROM_H) EACH(j, FROM_W) values[i][j] = load(source, value_in_block(block, FROM_POINTS, i, j, FROM_W, sizes), sizes);
    EACH(j, BY_COLUMNS ? 1 : TO_W) {
        sum_t factors[FROM_W];
        EACH(i, FROM_W) {
            factors[i] = across[j][i];
            EACH(other, TO_W * BY_COLUMNS) factors[i] = other == own_column ? across[other][i] : factors[i];
        }
        sums_t column[FROM_H];
        EACH(i, FROM_H) column[i] = combine(factors, values[i], FROM_W);
        EACH(i, TO_H) store(EPILOGUE_ARGUMENTS, value_in_block(block, !FROM_POINTS, i, j + own_column, TO_W, sizes), combine(down[i], column, FROM_H));
    }
}
