/* What both passes of a resize share: weighted sums in 32 bits, rounded to 8. */
#ifndef PATCHWIRE_SUMS_H
#define PATCHWIRE_SUMS_H

#include <string.h>

#include "kernels.h"

static inline uint8_t to_byte(int32_t sum, int bits) {
    int32_t value = sum >> bits;
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

#if HAVE_AVX2

AVX2_INLINE __m256i two_weights(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm256_set1_epi32(both);
}

/* Each lane of `pairs` holds the values for `tap` and the one after it. One multiply takes both, in 16 bits,
 * which is why a wide weight comes in two halves. */
AVX2_INLINE __m256i add_pairs(__m256i sums, __m256i pairs, const Taps *taps, ptrdiff_t tap, bool is_narrow) {
    __m256i low = _mm256_madd_epi16(pairs, two_weights(taps->low + tap));
    __m256i high = _mm256_slli_epi32(_mm256_madd_epi16(pairs, two_weights(taps->high + tap)), LOW_BITS);
    return _mm256_add_epi32(sums, is_narrow ? low : _mm256_add_epi32(low, high));
}

AVX2_INLINE __m256i to_bytes(const __m256i values[4]) {
    return _mm256_packus_epi16(_mm256_packs_epi32(values[0], values[1]), _mm256_packs_epi32(values[2], values[3]));
}

#endif
#endif
