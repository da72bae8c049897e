// Rounds blocks of 32 numbers to an MX format and back, with the bits that eager/mx.py gives.
#include <math.h>

#include "vectors.h"

#define EXPONENT 0x7F800000

INLINE float from_bits(int32_t bits) {
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

// Magnitudes are ordered as their bits are, and NaN's are the highest.
INLINE int32_t bits_of_largest(const float *block) {
    int32_t bits[32], largest = 0;
    memcpy(bits, block, sizeof bits);
    for (int n = 0; n < 32; n++) largest = MAX(largest, bits[n] & INT32_MAX);
    return largest;
}

// `offset` is added to the bits of a block's largest magnitude, whose exponent is then the scale's.
int run(const float *x, float *out, int64_t blocks, int64_t offset, int64_t mantissa, int64_t min_exponent,
        int64_t largest, int64_t threads) {
    floats limit = (floats){0} + (float)largest, least_binade = (floats){0} + ldexpf(1, min_exponent);
    float shift = ldexpf(1.5f, 23 - mantissa);
#pragma omp parallel for num_threads(threads) schedule(static) if (blocks > 1 << 11)
    for (int64_t block = 0; block < blocks; block++) {
        int32_t top = bits_of_largest(x + 32 * block), byte = MAX(0, (top + offset) >> 23);
        float divisor = from_bits(MAX(byte, 1) << 23);
        float scale = top > EXPONENT ? NAN : byte ? divisor : 0x1p-127f;
        for (int64_t at = 32 * block; at < 32 * (block + 1); at += LANES) {
            floats element = AT(x + at) / divisor;
            element = where(element > limit, limit, where(element < -limit, -limit, element));
            floats binade = (floats)((ints)element & EXPONENT);
            // Adding a number this large pushes the unwanted mantissa bits out of FP32.
            floats large = shift * where(binade < least_binade, least_binade, binade);
            AT(out + at) = (element + large - large) * scale;
        }
    }
    return 0;
}
