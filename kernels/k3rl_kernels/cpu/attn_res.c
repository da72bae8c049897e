// The attention-residual mix of `count` values in one pass, or with d_out, its gradients. Constant: WIDTH.
// d_query has a zeroed row for each thread.
#include <math.h>
#include <omp.h>

#include "vectors.h"

int run(const float **values, int64_t count, const float *query, const float *eps, int64_t rows, int64_t threads,
        float **outs, const float *d_out, float *d_query) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * WIDTH > 1 << 15)
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = row * WIDTH;
        float factors[count], scores[count], weights[count], largest = -INFINITY, total = 0;
        for (int n = 0; n < count; n++) {
            factors[n] = 1 / sqrtf(dot(values[n] + at, values[n] + at, WIDTH) / WIDTH + *eps);
            scores[n] = dot(values[n] + at, query, WIDTH) * factors[n];
            largest = MAX(largest, scores[n]);
        }
        for (int n = 0; n < count; n++) {
            weights[n] = expf(scores[n] - largest);
            total += weights[n];
        }
        for (int n = 0; n < count; n++) weights[n] /= total;
        if (!d_out) {
            float *restrict to = outs[0] + at;
            for (int n = 0; n < count; n++)
                for (int d = 0; d < WIDTH; d++) to[d] = (n ? to[d] : 0) + weights[n] * values[n][at + d];
            continue;
        }
        float d_weights[count], mean = 0;
        float *restrict sums = d_query + omp_get_thread_num() * WIDTH;
        for (int n = 0; n < count; n++) {
            d_weights[n] = dot(d_out + at, values[n] + at, WIDTH);
            mean += weights[n] * d_weights[n];
        }
        for (int n = 0; n < count; n++) {
            float d_dot = weights[n] * (d_weights[n] - mean) * factors[n];
            float shrink = d_dot * scores[n] * factors[n] / WIDTH;  // through the norm
            float *restrict to = outs[n] + at;
            for (int d = 0; d < WIDTH; d++) {
                to[d] = weights[n] * d_out[at + d] + d_dot * query[d] - shrink * values[n][at + d];
                sums[d] += d_dot * values[n][at + d];
            }
        }
    }
    return 0;
}
