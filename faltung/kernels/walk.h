// Work-items that walk a tensor in some order of its six axes, in runs along the fastest.
//
// AXIS_0 to AXIS_5 name the axes, slowest first, and EXTENT_0 to EXTENT_5 give their sizes.
#include "epilogue.h"

// `count` elements of the run are inside the tensor; none for a work-item past the end.
typedef struct { index_t at[6], count; } Run;

INLINE Run run_at(const Sizes sizes, index_t number, int length) {
    Run run;
    run.at[AXIS_5] = digit(&number, CEIL_DIV(EXTENT_5, length)) * length;
    run.at[AXIS_4] = digit(&number, EXTENT_4);
    run.at[AXIS_3] = digit(&number, EXTENT_3);
    run.at[AXIS_2] = digit(&number, EXTENT_2);
    run.at[AXIS_1] = digit(&number, EXTENT_1);
    run.at[AXIS_0] = number;
    run.count = number < EXTENT_0 ? min(EXTENT_5 - run.at[AXIS_5], (index_t)length) : 0;
    return run;
}

#define RUN_POSITION(name, run) POSITION(name, run.at[0], run.at[1], run.at[2], run.at[3], run.at[4], run.at[5])

INLINE void store_run_along(EPILOGUE_PARAMETERS, Run run, int axis, sums_t sums) {
    const Site site = site_at(sizes, run.at[0], run.at[1], run.at[2], run.at[3], run.at[4], run.at[5]);
    const Site step = site_at(sizes, axis == 0, axis == 1, axis == 2, axis == 3, axis == 4, axis == 5);
    if (run.count) store_result(EPILOGUE_ARGUMENTS, site, step, run.count, sums);
}

INLINE void store_run(EPILOGUE_PARAMETERS, Run run, sums_t sums) { store_run_along(EPILOGUE_ARGUMENTS, run, AXIS_5, sums); }
