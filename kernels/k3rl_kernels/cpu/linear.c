// out = x weight^T for a few rows of x, each K wide. K is a constant, given when this is compiled.
//
// Decoding is bound by reading the weights. A library repacks them for each product; this reads them once, as
// they lie, and fetches ahead while it multiplies. Lanes hold rows of x, so no row's sum depends on the others.
#include "vectors.h"

#define OUTPUTS (LANES == 16 ? 12 : 6)  // computed together; two vectors for each nearly fill the registers

INLINE void tile(const floats *columns, const float *weight, float *out, int rows, int64_t n, int outputs, int vectors) {
    floats sums[OUTPUTS][2] = {0};
    const float *next = weight + OUTPUTS * K;
    for (int k = 0; k < K; k++) {
        __builtin_prefetch(next + OUTPUTS * k, 0, 2);
        UNROLL for (int j = 0; j < outputs; j++)
            UNROLL for (int v = 0; v < vectors; v++) sums[j][v] += weight[j * K + k] * columns[k * vectors + v];
    }
    float done[OUTPUTS][2 * LANES];
    UNROLL for (int j = 0; j < outputs; j++)
        UNROLL for (int v = 0; v < vectors; v++) AT(&done[j][v * LANES]) = sums[j][v];
    for (int row = 0; row < MIN(rows, vectors * LANES); row++)
        UNROLL for (int j = 0; j < outputs; j++) out[row * n + j] = done[j][row];
}

INLINE void all_rows(const floats *columns, int vectors, const float *weight, float *out, int rows, int64_t n,
                     int outputs) {
    for (int v = 0; v < vectors; v += 2) {
        float *place = out + v * LANES * n;
        if (v + 1 < vectors) tile(columns + v * K, weight, place, rows - v * LANES, n, outputs, 2);
        else tile(columns + v * K, weight, place, rows - v * LANES, n, outputs, 1);
    }
}

int run(const float *x, const float *weight, float *out, int64_t rows, int64_t n, int64_t threads) {
    int vectors = (rows + LANES - 1) / LANES;
    float *columns = aligned_alloc(sizeof(floats), vectors * K * sizeof(floats));
    if (!columns) return 1;
    memset(columns, 0, vectors * K * sizeof(floats));
    for (int first = 0; first < rows; first += 2 * LANES) {  // transposed, in panels of two vectors
        int count = MIN(rows - first, 2 * LANES), width = count > LANES ? 2 * LANES : LANES;
        for (int k = 0; k < K; k++)
            for (int row = 0; row < count; row++) columns[first * K + k * width + row] = x[(first + row) * K + k];
    }
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t first = 0; first < n; first += OUTPUTS) {
        if (first + OUTPUTS <= n) all_rows((floats *)columns, vectors, weight + first * K, out + first, rows, n, OUTPUTS);
        else for (int64_t j = first; j < n; j++) all_rows((floats *)columns, vectors, weight + j * K, out + j, rows, n, 1);
    }
    free(columns);
    return 0;
}
