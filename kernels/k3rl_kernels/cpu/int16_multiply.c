// out = a b^T in FP32, for matrices that are packed as int16.h describes. No row's result depends on the other rows.
#include <immintrin.h>

#include "int16.h"

#define ROWS (LANES / 2)        // of a tile, whose columns are two panels of b
#define CACHED_BYTES (1 << 18)  // of a's rows, which stay in the second-level cache while all of b passes by

// sums + the dot product of each lane's two pairs.
INLINE ints add_products(ints sums, ints a, ints b) {
#if LANES == 16
    return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
    return (ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
    sums += (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    IN_REGISTER(sums);
    return sums;
#endif
}

typedef struct {
    float *first;
    int64_t stride, rows, columns;
    int adds;  // to what is there
} Output;

INLINE void store(Output out, floats totals[ROWS][2], int rows) {
    for (int row = 0; row < MIN(rows, out.rows); row++) {
        float *to = out.first + row * out.stride;
        const float *from = (const float *)totals[row];
        if (out.columns >= STEP)
            for (int n = 0; n < STEP; n += LANES) AT(to + n) = AT(from + n) + (out.adds ? AT(to + n) : (floats){0});
        else
            for (int n = 0; n < out.columns; n++) to[n] = out.adds ? to[n] + from[n] : from[n];
    }
}

// `a` is the first row's lane. Meanwhile memory is fetched from `ahead`, `pace` bytes for each pair.
INLINE void tile(const int32_t *a, const ints *b, int64_t depth, Output out, int rows, const char *ahead, int pace) {
    const ints *panels[] = {b, b + PANEL_VECTORS(depth)};
    floats totals[ROWS][2] = {0};
    for (int row = 0; row < rows; row++)
        for (int n = 0; n < STEP; n += 16) __builtin_prefetch(out.first + row * out.stride + n, 1);
    for (int64_t left = PARTS(depth, STEP) * LANES, at = 0; left > 0; left -= BLOCK / 2) {
        int64_t scales = at++;
        ints sums[ROWS][2] = {0};
        for (int64_t end = at + MIN(left, BLOCK / 2); at < end; at += 2, ahead += 2 * pace) {
            UNROLL for (int n = 0; n < 2; n++) {
                __builtin_prefetch(ahead + n * pace, 0, 2);
                if (LANES == 16) __builtin_prefetch(ahead + n * pace + pace / 2, 0, 2);
                ints columns[] = {panels[0][at + n], panels[1][at + n]};
                UNROLL for (int v = 0; v < 2; v++) IN_REGISTER(columns[v]);
                UNROLL for (int row = 0; row < rows; row++) {
                    ints pair = (ints){0} + a[(at + n) * LANES + row];
                    UNROLL for (int v = 0; v < 2; v++) sums[row][v] = add_products(sums[row][v], pair, columns[v]);
                }
            }
        }
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int v = 0; v < 2; v++) {
                floats scale = (floats)((ints){0} + a[scales * LANES + row]) * (floats)panels[v][scales];
                totals[row][v] += scale * __builtin_convertvector(sums[row][v], floats);
            }
    }
    store(out, totals, rows);
}

typedef struct {
    const ints *a, *b;
    float *out;
    int64_t rows, columns, depth, stride, adds;
} Product;

// The rows from `first` up to `end`, by the two panels of b that begin at `column`.
// Decoding is bound by reading b, so each tile fetches its share of the two that begin at `next_column`.
static void multiply_strip(const Product *p, int64_t first, int64_t end, int64_t column, int64_t next_column) {
    int64_t size = PANEL_VECTORS(p->depth), tiles = PARTS(end - first, ROWS);
    const ints *own = p->b + column / LANES * size;
    const char *ahead = (const char *)(p->b + next_column / LANES * size);
    int pace = PARTS(2 * sizeof(ints), tiles);
    for (int64_t row = first; row < end; row += ROWS, ahead += 2 * size * sizeof(ints) / tiles) {
        const int32_t *lane = (const int32_t *)(p->a + row / LANES * size) + row % LANES;
        Output place = {p->out + row * p->stride + column, p->stride, p->rows - row, p->columns - column, p->adds};
        if (place.rows > ROWS / 2) tile(lane, own, p->depth, place, ROWS, ahead, pace);
        else if (place.rows > 1) tile(lane, own, p->depth, place, ROWS / 2, ahead, pace);
        else tile(lane, own, p->depth, place, 1, ahead, pace);
    }
}

int run(const ints *a, const ints *b, float *out, int64_t rows, int64_t columns, int64_t depth, int64_t stride,
        int64_t adds, int64_t threads) {
    Product product = {a, b, out, rows, columns, depth, stride, adds};
    int64_t panels = PARTS(rows, LANES), bytes = panels * PANEL_VECTORS(depth) * sizeof(ints);
    int64_t together = PARTS(panels, PARTS(bytes, CACHED_BYTES)) * LANES;
    int64_t across = PARTS(columns, STEP), strips = PARTS(rows, together) * across;
    _Atomic int64_t taken = 0;
    // A thread takes each strip one turn early, so that it knows what to fetch.
#pragma omp parallel num_threads(threads)
    for (int64_t strip = taken++, next; strip < strips; strip = next) {
        next = taken++;
        int64_t first = strip / across * together, fetched = next < strips ? next : strip;
        multiply_strip(&product, first, MIN(first + together, rows), strip % across * STEP, fetched % across * STEP);
    }
    return 0;
}
