// A depthwise convolution in one pass: out[n] = sum_i taps[i] * x[firsts[n] + i], added in that order.
// With d_out it adds the gradients to `out`, which is then shaped as x, and to d_taps. Constant: TAPS.
#include "vectors.h"

// Each thread has channels of its own, whose number is a multiple of LANES, so none adds to another's gradients.
int run(const float *x, const float *taps, const int64_t *firsts, int64_t rows, int64_t channels, int64_t threads,
        float *out, const float *d_out, float *d_taps) {
    int64_t parts = rows * channels > 1 << 16 ? threads : 1, vectors = channels / LANES;
#pragma omp parallel for num_threads(threads) schedule(static) if (parts > 1)
    for (int64_t part = 0; part < parts; part++)
        for (int64_t row = 0; row < rows; row++)
            for (int64_t c = vectors * part / parts * LANES; c < vectors * (part + 1) / parts * LANES; c += LANES) {
                int64_t first = firsts[row] * channels + c;
                if (d_out) {
                    floats upstream = AT(d_out + row * channels + c);
                    UNROLL for (int i = 0; i < TAPS; i++) {
                        AT(out + first + i * channels) += upstream * AT(taps + i * channels + c);
                        AT(d_taps + i * channels + c) += upstream * AT(x + first + i * channels);
                    }
                    continue;
                }
                floats sum = AT(x + first) * AT(taps + c);
                IN_REGISTER(sum);  // or the compiler may fuse this product, and round the second instead
                UNROLL for (int i = 1; i < TAPS; i++) sum += AT(x + first + i * channels) * AT(taps + i * channels + c);
                AT(out + row * channels + c) = sum;
            }
    return 0;
}
