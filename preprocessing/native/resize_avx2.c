/* Both passes of a resize in 256-bit vectors. */
#include "kernels.h"

#if HAVE_AVX2

typedef __m256i Vector;
#define TARGET AVX2
#define V(operation) _mm256_##operation

AVX2_INLINE Vector add_products(Vector sums, Vector pairs, Vector weights) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, weights));
}

AVX2_INLINE Vector in_each_lane(__m128i lane) { return _mm256_broadcastsi128_si256(lane); }

AVX2_INLINE Vector load_lanes(uint8_t *const *rows, ptrdiff_t offset) {
    return _mm256_loadu2_m128i((const __m128i *)(rows[4] + offset), (const __m128i *)(rows[0] + offset));
}

AVX2_INLINE void store_lanes(uint8_t *const *rows, ptrdiff_t offset, Vector lanes) {
    _mm256_storeu2_m128i((__m128i *)(rows[4] + offset), (__m128i *)(rows[0] + offset), lanes);
}

#include "resize_x86.h"

bool resize_height_avx2(Picture source, Picture target, const Weights *weights) {
    return (source.width * CHANNELS < VECTOR ? resize_height_portable : resize_height)(source, target, weights);
}

bool resize_width_avx2(Picture source, Picture target, const Weights *weights) {
    /* The band of a very flat picture would be mostly repeats, and many times the picture's size. */
    return (source.height < BAND / 2 ? resize_width_portable : resize_width)(source, target, weights);
}

#endif
