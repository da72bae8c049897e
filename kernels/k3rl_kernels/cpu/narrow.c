// out = a b in FP32, where b is small enough to stay in the processor's cache. The factors may have any strides.
// Each sum is taken in the order of the depth, so a row's result does not depend on the other rows.
#include "vectors.h"

#define PANEL (2 * LANES)            // columns that are computed together
#define ROWS (LANES == 16 ? 12 : 6)  // and rows; their sums nearly fill the registers

typedef struct {
    const float *first;
    int64_t row_stride, column_stride;
} Matrix;

// Some columns of b, as [depth, PANEL] with zeros after the last.
static void copy_panel(float *panel, Matrix b, int64_t depth, int64_t columns) {
    if (columns < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
    if (b.column_stride == 1 && columns == PANEL) {
        for (int64_t k = 0; k < depth; k++) memcpy(panel + k * PANEL, b.first + k * b.row_stride, PANEL * sizeof(float));
        return;
    }
    int64_t k = 0;
    if (b.row_stride == 1 && columns == PANEL)
        for (; k + LANES <= depth; k += LANES)
            for (int n = 0; n < PANEL; n += LANES)
                transpose_square(panel + k * PANEL + n, PANEL, b.first + k + n * b.column_stride, b.column_stride);
    for (; k < depth; k++)
        for (int n = 0; n < columns; n++) panel[k * PANEL + n] = b.first[k * b.row_stride + n * b.column_stride];
}

INLINE void tile(Matrix a, const float *panel, int64_t depth, float *out, int64_t stride, int columns, int rows) {
    floats sums[ROWS][2] = {0};
    for (int64_t k = 0; k < depth; k++) {
        floats halves[] = {AT(panel + k * PANEL), AT(panel + k * PANEL + LANES)};
        UNROLL for (int half = 0; half < 2; half++) IN_REGISTER(halves[half]);
        UNROLL for (int row = 0; row < rows; row++) {
            float number = a.first[row * a.row_stride + k * a.column_stride];
            UNROLL for (int half = 0; half < 2; half++) sums[row][half] += number * halves[half];
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        floats own[] = {sums[row][0], sums[row][1]};
        if (columns == PANEL) memcpy(out + row * stride, own, sizeof own);
        else memcpy(out + row * stride, own, columns * sizeof(float));
    }
}

static void multiply(Matrix a, Matrix b, float *panels, float *out, int64_t rows, int64_t depth, int64_t columns,
                     int64_t threads) {
    for (int64_t column = 0; column < columns; column += PANEL) {
        Matrix own = {b.first + column * b.column_stride, b.row_stride, b.column_stride};
        copy_panel(panels + column * depth, own, depth, MIN(PANEL, columns - column));
    }
#pragma omp parallel for num_threads(threads) schedule(static) collapse(2) if (rows * depth * columns > 1 << 21)
    for (int64_t first = 0; first < rows; first += ROWS)
        for (int64_t column = 0; column < columns; column += PANEL) {
            const float *panel = panels + column * depth;
            int width = MIN(PANEL, columns - column);
            for (int64_t row = first, end = MIN(first + ROWS, rows), step; row < end; row += step) {
                Matrix own = {a.first + row * a.row_stride, a.row_stride, a.column_stride};
                float *to = out + row * columns + column;
                step = end - row == ROWS ? ROWS : end - row >= 4 ? 4 : 1;
                if (step == ROWS) tile(own, panel, depth, to, columns, width, ROWS);
                else if (step == 4) tile(own, panel, depth, to, columns, width, 4);
                else tile(own, panel, depth, to, columns, width, 1);
            }
        }
}

// The rows of a are in `groups`, with `counts` rows each, and each group has its own b. `out` is contiguous.
// Returns 1 if there is no memory.
int run(const float *a, int64_t a_row_stride, int64_t a_column_stride, const float *b, int64_t b_group_stride,
        int64_t b_row_stride, int64_t b_column_stride, float *out, const int64_t *counts, int64_t groups, int64_t depth,
        int64_t columns, int64_t threads) {
    int64_t padded_columns = (columns + PANEL - 1) / PANEL * PANEL;
    float *panels = aligned_alloc(sizeof(floats), MAX(1, depth * padded_columns / LANES) * sizeof(floats));
    if (!panels) return 1;
    for (int64_t group = 0, row = 0; group < groups; row += counts[group++]) {
        Matrix rows = {a + row * a_row_stride, a_row_stride, a_column_stride};
        Matrix own = {b + group * b_group_stride, b_row_stride, b_column_stride};
        if (counts[group]) multiply(rows, own, panels, out + row * columns, counts[group], depth, columns, threads);
    }
    free(panels);
    return 0;
}
