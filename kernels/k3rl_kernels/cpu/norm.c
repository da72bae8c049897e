// RMSNorm of each row. Constant: WIDTH.
#include <math.h>

#include "vectors.h"

int run(const float *x, const float *weight, float *restrict out, int64_t rows, const float *eps) {
    for (; rows; rows--, x += WIDTH, out += WIDTH) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int d = 0; d < WIDTH; d++) squares += x[d] * x[d];
        float factor = 1 / sqrtf(squares / WIDTH + *eps);
        for (int d = 0; d < WIDTH; d++) out[d] = x[d] * factor * weight[d];
    }
    return 0;
}
