// Winograd's three transforms. Each is to = MATRIX * from * MATRIX transposed, on a square of FROM x FROM values.
//
// Tile     A work-item owns one square for each of OUT_LANES neighbours along the walk's fastest axis.
// Squares  In a tensor of images, square (h, w) starts at (h * STEP - PAD_H, w * STEP - PAD_W), and is 0 outside the
//          borders. In a tensor of points, its values lie along the group axis, G apart.
#include "walk.h"

#if OUT_LANES == 1
#define ACCESSES UNROLL
#else
#define ACCESSES ROLLED  // a vector access is much code, and 36 of them take seconds to compile
#endif

DEFINE_GATHER(gather_source, SOURCE_TYPE, sum_t, OUT_LANES)

INLINE Run value_in_square(Run run, bool of_points, int i, int j, int side, const Sizes sizes) {
    if (of_points) {
        run.at[0] += (i * side + j) * G;
    } else {
        run.at[4] = run.at[4] * STEP - PAD_H + i, run.at[5] = run.at[5] * STEP - PAD_W + j;
        if (!within(run.at[4], H) || !within(run.at[5], W)) run.count = 0;
    }
    return run;
}

INLINE sums_t combine(int row, const sums_t values[FROM]) {
    const sum_t matrix[TO][FROM] = MATRIX;
    sums_t sum = -0.0f;
    UNROLL for (int i = 0; i < FROM; i++)
        if (matrix[row][i] != 0) sum = fma((sums_t)matrix[row][i], values[i], sum);
    return sum;
}

KERNEL winograd(global const STORED(SOURCE_TYPE) *restrict source, EPILOGUE_PARAMETERS) {
    const Run square = run_at(sizes, work_item(), OUT_LANES);
    if (!square.count) return;
    sums_t halfway[TO][FROM];
    ACCESSES for (int i = 0; i < FROM; i++) {
        sums_t row[FROM];
        ACCESSES for (int j = 0; j < FROM; j++) {
            const Run run = value_in_square(square, FROM_POINTS, i, j, FROM, sizes);
            row[j] = run.count ? gather_source(source + RUN_POSITION(SOURCE, run), STRIDE(SOURCE, AXIS_5), run.count) : 0;
        }
        UNROLL for (int j = 0; j < TO; j++) halfway[j][i] = combine(j, row);
    }
    ACCESSES for (int j = 0; j < TO; j++) {
        sums_t column[TO];
        UNROLL for (int i = 0; i < TO; i++) column[i] = combine(i, halfway[j]);
        ACCESSES for (int i = 0; i < TO; i++)
            store_run(EPILOGUE_ARGUMENTS, value_in_square(square, !FROM_POINTS, i, j, TO, sizes), column[i]);
    }
}
