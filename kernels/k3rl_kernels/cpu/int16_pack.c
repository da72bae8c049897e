// Packs an FP32 matrix as int16.h describes. Either its rows or its columns are contiguous.
#include <math.h>

#include "int16.h"

#define STRIP 16  // panels of a transposed matrix that are packed together, so that it is read in long runs

typedef uint32_t words __attribute__((vector_size(4 * LANES)));

// The first `count` numbers at an address, and then zeros.
INLINE floats load(const float *address, int64_t count) {
    if (count >= LANES) return AT(address);
    floats numbers = {0};
    for (int lane = 0; lane < count; lane++) numbers[lane] = address[lane];
    return numbers;
}

// The floor stands for squares that were too small for FP32. A non-finite number makes the scale so, and the product.
INLINE floats scales_of(floats squares) {
    floats scales;
    for (int lane = 0; lane < LANES; lane++) scales[lane] = sqrtf(squares[lane] + 1e-35f) / UNIT;
    return scales;
}

// Adding 1.5 * 2^23 rounds a number to the nearest integer, and leaves that in its lowest bits.
INLINE ints paired(floats low, floats high, floats factor) {
    return (ints)(((words)(low * factor + 12582912.0f) & 0xffff) | (words)(high * factor + 12582912.0f) << 16);
}

// One block of one panel, from rows that are `stride` apart.
INLINE void pack_rows(const float *x, int64_t stride, int64_t rows, int depth, ints *out) {
#define COLUMNS(row, k) load(x + row * stride + (k), row < rows ? depth - (k) : 0)
    floats squares[LANES] = {0};
    for (int k = 0; k < depth; k += LANES)
        UNROLL for (int row = 0; row < LANES; row++) squares[row] += COLUMNS(row, k) * COLUMNS(row, k);
    floats scales = scales_of(sums_of(squares)), factors = 1 / scales;
    *out++ = (ints)scales;
    for (int k = 0; k < depth; k += STEP, out += LANES) {
        ints square[LANES];
        UNROLL for (int row = 0; row < LANES; row++)
            square[row] = paired(COLUMNS(row, k), COLUMNS(row, k + LANES), (floats){0} + factors[row]);
        transpose(square);
        UNROLL for (int n = 0; n < LANES; n++) out[n] = square[n];
    }
}

// One block of some panels, from columns that are `stride` apart.
INLINE void pack_columns(const float *x, int64_t stride, int64_t rows, int depth, ints *out, int panels, int64_t size) {
#define ROWS(panel, k) load(x + (k) * stride + panel * LANES, (k) < depth ? rows - panel * LANES : 0)
    floats squares[STRIP] = {0}, factors[STRIP];
    for (int k = 0; k < depth; k++) {
        for (int panel = 0; panel < panels; panel += 16 / LANES) __builtin_prefetch(x + (k + 8) * stride + panel * LANES);
        for (int panel = 0; panel < panels; panel++) squares[panel] += ROWS(panel, k) * ROWS(panel, k);
    }
    for (int panel = 0; panel < panels; panel++) {
        floats scales = scales_of(squares[panel]);
        out[panel * size] = (ints)scales;
        factors[panel] = 1 / scales;
    }
    for (int k = 0; k < depth; k += STEP)
        for (int panel = 0; panel < panels; panel++)
            UNROLL for (int n = 0; n < LANES; n++)
                out[panel * size + 1 + k / 2 + n] = paired(ROWS(panel, k + n), ROWS(panel, k + n + LANES), factors[panel]);
}

int run(const float *x, ints *out, int64_t rows, int64_t depth, int64_t row_stride, int64_t column_stride,
        int64_t threads) {
    int64_t panels = 2 * PARTS(rows, STEP), size = PANEL_VECTORS(depth), together = column_stride == 1 ? 1 : STRIP;
#pragma omp parallel for num_threads(threads) schedule(static) collapse(2) if (rows * depth > 1 << 15)
    for (int64_t panel = 0; panel < panels; panel += together)
        for (int64_t k = 0; k < depth; k += BLOCK) {
            const float *from = x + panel * LANES * row_stride + k * column_stride;
            ints *to = out + panel * size + k / BLOCK * BLOCK_VECTORS;
            int64_t left = rows - panel * LANES;
            int length = MIN(BLOCK, depth - k);
            // The same call twice lets the compiler drop the checks for an edge from the common case.
            int is_whole = left >= together * LANES && length % STEP == 0;
            if (column_stride == 1 && left <= 0) memset(to, 0, (1 + PARTS(length, STEP) * LANES) * sizeof(ints));
            else if (column_stride == 1 && is_whole) pack_rows(from, row_stride, LANES, length / STEP * STEP, to);
            else if (column_stride == 1 && left == 1) pack_rows(from, row_stride, 1, length, to);
            else if (column_stride == 1) pack_rows(from, row_stride, left, length, to);
            else if (is_whole) pack_columns(from, column_stride, STRIP * LANES, length / STEP * STEP, to, STRIP, size);
            else pack_columns(from, column_stride, left, length, to, MIN(STRIP, panels - panel), size);
        }
    return 0;
}
