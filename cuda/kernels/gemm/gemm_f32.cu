// The `f32` profile: each output is summed in ascending k, one fma for each product.
#include "gemm/panels.cuh"

LARGE_KERNEL gemm_f32(PARAMETER PanelGemmArgs args) {
    multiply_panels(args, [](float (&sums)[OWN][OWN], const Stage& stage) {
        UNROLL
        for (int k = 0; k < DEPTH; ++k) {
            const Words a(stage.lines[0][k], 0), b(stage.lines[1][k], 1);
            FOR_EACH_OUTPUT(i, j) sums[i][j] = fmaf(float_of(a[i]), float_of(b[j]), sums[i][j]);
        }
    });
}
