// Rotary positions: channels d and d + HALF of each head turn by the token's angle, or back. Constant: HALF.
#include "vectors.h"

int run(const float *x, int64_t stride, const float *cos, const float *sin, float *restrict out, int64_t tokens,
        int64_t heads, int64_t direction, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(static) if (tokens > 96)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t head = 0; head < heads; head++) {
            const float *from = x + token * stride + head * 2 * HALF;
            float *to = out + (token * heads + head) * 2 * HALF;
#pragma omp simd
            for (int d = 0; d < HALF; d++) {
                float c = cos[token * HALF + d], s = (float)direction * sin[token * HALF + d];
                to[d] = from[d] * c - from[d + HALF] * s;
                to[d + HALF] = from[d + HALF] * c + from[d] * s;
            }
        }
    return 0;
}
