// The numbers in the key-value cache, which are FP16 if the constant HALVES is 1, and otherwise FP32.
#pragma once
#include "vectors.h"

#if HALVES
#include <immintrin.h>

typedef uint16_t Cached;

INLINE Cached to_cached(float number) { return _cvtss_sh(number, _MM_FROUND_TO_NEAREST_INT); }

INLINE floats read_cached(const Cached *address) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)address));
#else
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)address));
#endif
}
#else
typedef float Cached;

INLINE Cached to_cached(float number) { return number; }

INLINE floats read_cached(const Cached *address) { return AT(address); }
#endif
