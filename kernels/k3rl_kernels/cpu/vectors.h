// Vectors as wide as this CPU's registers, in the notation of GCC and Clang.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define FROM(n, step) EIGHT(n, step), EIGHT(n + 8 * step, step)
#else
#define LANES 8
#define FROM EIGHT
#endif
#define EIGHT(n, s) n, n + s, n + 2 * s, n + 3 * s, n + 4 * s, n + 5 * s, n + 6 * s, n + 7 * s
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif
#define AT(address) (*(floats *)(address))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define UNROLL _Pragma("GCC unroll 32")
#define INLINE static inline __attribute__((always_inline))

// Left alone, the compiler loads a vector again for each use, and reorders additions until it has no registers.
#ifdef __AVX2__
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif

INLINE floats where(ints mask, floats a, floats b) { return (floats)(((ints)a & mask) | ((ints)b & ~mask)); }

INLINE float dot(const float *a, const float *b, int width) {
    floats parts = {0};
    float sum = 0;
    for (int d = 0; d + LANES <= width; d += LANES) parts += AT(a + d) * AT(b + d);
    for (int d = width - width % LANES; d < width; d++) sum += a[d] * b[d];
    for (int lane = 0; lane < LANES; lane++) sum += parts[lane];
    return sum;
}

// The sums of adjacent lanes: a's, then b's.
INLINE floats neighbours(floats a, floats b) { return SHUFFLE(a, b, FROM(0, 2)) + SHUFFLE(a, b, FROM(1, 2)); }

// Joins `count` vectors, a power of two, by summing each one's lanes in runs of `count`.
INLINE floats sums_by_neighbours(floats *parts, int count) {
    UNROLL for (count /= 2; count; count /= 2)
        UNROLL for (int n = 0; n < count; n++) parts[n] = neighbours(parts[2 * n], parts[2 * n + 1]);
    return parts[0];
}

// Lane n of the result is the sum of the lanes of parts[n].
INLINE floats sums_of(floats parts[LANES]) { return sums_by_neighbours(parts, LANES); }

INLINE void transpose(ints square[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        ints next[LANES];
        UNROLL for (int n = 0; n < LANES / 2; n++) {
            next[n] = SHUFFLE(square[2 * n], square[2 * n + 1], FROM(0, 2));
            next[n + LANES / 2] = SHUFFLE(square[2 * n], square[2 * n + 1], FROM(1, 2));
        }
        UNROLL for (int n = 0; n < LANES; n++) square[n] = next[n];
    }
}

INLINE void transpose_square(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    ints square[LANES];
    UNROLL for (int n = 0; n < LANES; n++) square[n] = (ints)AT(from + n * from_stride);
    transpose(square);
    UNROLL for (int n = 0; n < LANES; n++) AT(to + n * to_stride) = (floats)square[n];
}

// e^x for x <= 0, to the last bit or two: 2^n times a series in the remainder.
INLINE floats exponential(floats x) {
    floats zero = {0}, sum = zero + 1;
    ints n = __builtin_convertvector(where(x < -87, zero, x) * 1.44269504f - 0.5f, ints);
    floats whole = __builtin_convertvector(n, floats), rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    UNROLL for (int term = 7; term > 0; term--) sum = 1 + sum * (rest * (1.0f / term));
    return where(x < -87, zero, sum * (floats)((n + 127) << 23));
}

INLINE floats sigmoid(floats x) {
    floats small = exponential(where(x < 0, x, -x));
    return where(x < 0, small, (floats){0} + 1) / (1 + small);
}
