// out = x weight^T for a few rows of x, with up to three weights side by side. Constant: K, the even width of x.
//
// Decoding is bound by reading the weights. A library repacks them for each product; this reads them once, as they
// lie, and fetches ahead while it multiplies. A vector holds two columns of ROWS rows, so that each load of two
// weights serves many products, and no row's sum depends on the other rows.
#include "vectors.h"

#define ROWS (LANES / 2)
#define OUTPUTS (LANES == 16 ? 12 : 6)  // computed together; two vectors for each nearly fill the registers
typedef int64_t pair __attribute__((aligned(4), may_alias));
typedef int64_t pairs __attribute__((vector_size(4 * LANES)));

INLINE void tile(const floats *x, const float *weight, float *out, int rows, int64_t n, int outputs, int vectors) {
    floats sums[OUTPUTS][2] = {0};
    for (int k = 0; k < K; k += 2, x += 2) {
        __builtin_prefetch(weight + OUTPUTS * (K + k), 0, 2);
        if (OUTPUTS > 8) __builtin_prefetch(weight + OUTPUTS * (K + k + 1), 0, 2);
        UNROLL for (int j = 0; j < outputs; j++) {
            floats both = (floats)((pairs){0} + *(const pair *)(weight + j * K + k));
            UNROLL for (int v = 0; v < vectors; v++) sums[j][v] += both * x[v];
        }
    }
    float done[OUTPUTS][LANES];
    UNROLL for (int j = 0; j < outputs; j++) AT(done[j]) = neighbours(sums[j][0], sums[j][1]);
    for (int row = 0; row < MIN(rows, LANES); row++)
        UNROLL for (int j = 0; j < outputs; j++) out[row * n + j] = done[j][row];
}

INLINE void all_rows(const floats *x, const float *weight, float *out, int rows, int64_t n, int outputs) {
    for (; rows > ROWS; rows -= LANES, x += K, out += LANES * n) tile(x, weight, out, rows, n, outputs, 2);
    if (rows > 0) tile(x, weight, out, rows, n, outputs, 1);
}

int run(const float *x, float *out, int64_t rows, int64_t threads, const float *first, int64_t first_outputs,
        const float *second, int64_t second_outputs, const float *third, int64_t third_outputs) {
    const float *weights[] = {first, second, third};
    int64_t starts[] = {0, first_outputs, first_outputs + second_outputs, first_outputs + second_outputs + third_outputs};
    size_t bytes = (rows + LANES - 1) / LANES * K * sizeof(floats), n = starts[3];
    pair *turned = aligned_alloc(sizeof(floats), bytes);
    if (!turned) return 1;
    if (rows % LANES) memset(turned, 0, bytes);
    for (int row = 0; row < rows; row++)
        for (int k = 0; k < K; k += 2)
            turned[(row / LANES * K + k) * ROWS + row % LANES] = *(const pair *)(x + row * K + k);
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t column = 0; column < n; column += OUTPUTS)
        for (int64_t at = column, outputs; at < MIN(column + OUTPUTS, n); at += outputs) {
            int part = (at >= starts[1]) + (at >= starts[2]);
            const float *weight = weights[part] + (at - starts[part]) * K;
            outputs = at == column && at + OUTPUTS <= starts[part + 1] ? OUTPUTS : 1;
            if (outputs == OUTPUTS) all_rows((floats *)turned, weight, out + at, rows, n, OUTPUTS);
            else all_rows((floats *)turned, weight, out + at, rows, n, 1);
        }
    free(turned);
    return 0;
}
