// Kernels that try a vendor path on known data. runtime/probes.py checks what they write.
#include "types.h"

#if PROBE_WGMMA
#include "hopper.h"

// product = matrix * (its first WGMMA_COLUMNS rows, transposed), for a matrix of 64 x 64.
KERNEL probe(global const ushort *matrix, global uchar *map, global float *product, const Sizes sizes) {
    local uchar memory[BLOCK_BYTES + 8] __attribute__((aligned(1024)));
    const Copy copy = {LOCAL_ADDRESS(memory), LOCAL_ADDRESS(memory) + BLOCK_BYTES, map};
    const int t = get_local_id(0);
    if (t == 0) {
        set_map_address(map, matrix);
        publish_maps(map, 1);
        barrier_init(copy.barrier, 1);
        show_to_copy_engine();
        barrier_expect(copy.barrier, BLOCK_BYTES);
        copy_box(copy, 0, 0, 0, 0);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    barrier_wait(copy.barrier, 0);
    float sums[4] = {0};
    WGMMA_PIN(sums);
    WGMMA_BEGIN();
    UNROLL for (int slice = 0; slice < 4; slice++)
        WGMMA(sums, operand_at(copy.to, true, 0, slice), operand_at(copy.to, true, 0, slice), 1, 1);
    WGMMA_COMMIT();
    WGMMA_WAIT(0);
    WGMMA_PIN(sums);
    UNROLL for (int i = 0; i < 4; i++) product[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = sums[i];
}

#else

KERNEL probe(global const float8 *values, global ushort8 *rounded, const Sizes sizes) {
    rounded[work_item()] = NARROW(bfloat16, 8, values[work_item()]);
}
#endif
