// Attention of one query for each row over that row's pages, read where they lie.
// Constants: GROUP query heads share a key head; keys are DK wide and values DV; a page has PAGE tokens, WIDTH apart.
#include "vectors.h"

#define NONE -1e30f

// e^x for x <= 0, to the last bit or two. Unlike expf, it vectorises.
static inline float exponential(float x) {
    float held = x < -87.0f ? -87.0f : x;
    int32_t n = (int32_t)(held * 1.44269504f - 0.5f), bits = (n + 127) << 23;
    float r = held - n * 0.693359375f + n * 2.12194440e-4f, sum = 1.0f, power;
    UNROLL for (int term = 7; term > 0; term--) sum = 1.0f + sum * (r * (1.0f / term));
    memcpy(&power, &bits, sizeof power);
    return x < -87.0f ? 0.0f : sum * power;
}

static void attend(const float *q, const float *k, const float *v, int64_t page_stride, const int64_t *pages,
                   int64_t length, float scale, float *out) {
    float largest[GROUP], total[GROUP] = {0}, sums[GROUP][DV] = {0};
    for (int g = 0; g < GROUP; g++) largest[g] = NONE;
    for (int64_t first = 0; first < length; first += PAGE, pages++) {
        const float *keys = k + *pages * page_stride, *values = v + *pages * page_stride;
        const float *next = k + pages[first + PAGE < length] * page_stride;
        int count = MIN(PAGE, length - first);
        float weights[GROUP][PAGE];
        for (int t = 0; t < PAGE; t++) {
            for (int d = 0; d < WIDTH; d += 16) __builtin_prefetch(next + t * WIDTH + d, 0, 2);
            for (int g = 0; g < GROUP; g++) {
                float dot = 0;
#pragma omp simd reduction(+ : dot)
                for (int d = 0; d < DK; d++) dot += q[g * DK + d] * keys[t * WIDTH + d];
                weights[g][t] = t < count ? dot * scale : NONE;
            }
        }
        for (int g = 0; g < GROUP; g++) {
            float top = largest[g], added = 0, sum[DV];
#pragma omp simd reduction(max : top)
            for (int t = 0; t < PAGE; t++) top = weights[g][t] > top ? weights[g][t] : top;
#pragma omp simd reduction(+ : added)
            for (int t = 0; t < PAGE; t++) added += weights[g][t] = exponential(weights[g][t] - top);
            float kept = top == largest[g] ? 1.0f : exponential(largest[g] - top);
            largest[g] = top, total[g] = total[g] * kept + added;
            for (int d = 0; d < DV; d++) sum[d] = sums[g][d] * kept;
            for (int t = 0; t < count; t++)
                for (int d = 0; d < DV; d++) sum[d] += weights[g][t] * values[t * WIDTH + d];
            memcpy(sums[g], sum, sizeof sum);
        }
    }
    for (int g = 0; g < GROUP; g++)
        for (int d = 0; d < DV; d++) out[g * DV + d] = sums[g][d] / total[g];
}

int run(const float *q, const float *k, const float *v, const int64_t *table, const int64_t *lengths, float *out,
        int64_t rows, int64_t heads, int64_t page_stride, int64_t head_stride, int64_t table_stride,
        const float *scale, int64_t threads) {
    // Head by head, so that the rows of a group find their shared prompt still in the processor's cache.
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (int64_t head = 0; head < heads; head++)
        for (int64_t row = 0; row < rows; row++) {
            int64_t place = (row * heads + head) * GROUP, offset = head * head_stride;
            attend(q + place * DK, k + offset, v + offset, page_stride, table + row * table_stride, lengths[row],
                   *scale, out + place * DV);
        }
    return 0;
}
