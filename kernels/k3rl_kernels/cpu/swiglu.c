// SiLU(gate) * up in one pass, or with d_out, its gradients. Constant: WIDTH, a multiple of 16.
#include "vectors.h"

int run(const float *gate, const float *up, int64_t stride, int64_t rows, int64_t threads, float *out,
        const float *d_out, float *d_up) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * WIDTH > 1 << 16)
    for (int64_t row = 0; row < rows; row++)
        for (int d = 0; d < WIDTH; d += LANES) {
            int64_t at = row * WIDTH + d;
            floats g = AT(gate + row * stride + d), u = AT(up + row * stride + d);
            floats small = exponential(where(g < 0, g, -g)), sigmoid = where(g < 0, small, (floats){0} + 1) / (1 + small);
            if (d_out) {
                AT(d_up + at) = AT(d_out + at) * g * sigmoid;
                AT(out + at) = AT(d_out + at) * u * sigmoid * (1 + g * (1 - sigmoid));
            } else {
                AT(out + at) = g * sigmoid * u;
            }
        }
    return 0;
}
