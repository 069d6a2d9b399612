/* Brings a palette's indices, grey with alpha, or RGBA to RGB. */
#include <string.h>

#include "kernels.h"

/* Rounded as Pillow's paste rounds. */
INLINE uint8_t blend(int value, int background, int alpha) {
    const int sum = value * alpha + background * (255 - alpha) + 128;
    return (uint8_t)((sum + (sum >> 8)) >> 8);
}

/* Four bytes move faster than three, and the next pixel overwrites the spare one. */
INLINE void put(uint8_t *to, const uint8_t *colour, bool is_last) {
    if (is_last)
        memcpy(to, colour, CHANNELS);
    else
        memcpy(to, colour, 4);
}

INLINE void flatten_run(const uint8_t *from, uint8_t *to, ptrdiff_t count, int channels, const uint8_t *colours) {
    for (ptrdiff_t x = 0; x < count; x++, from += channels, to += CHANNELS) {
        const int alpha = colours ? from[channels - 1] : 255;
        if (channels == 1)
            put(to, colours + 4 * *from, x == count - 1);
        else if (channels == 4 && alpha == 255)
            put(to, from, x == count - 1);
        else
            for (int c = 0; c < CHANNELS; c++) {
                const uint8_t value = from[channels == 2 ? 0 : c];
                to[c] = alpha == 255 ? value : blend(value, colours[c], alpha);
            }
    }
}

void flatten_portable(Picture source, Picture target, const uint8_t *colours) {
    uint8_t palette[4 * 256] = {0};
    for (int i = 0; i < 256 && source.pixel_stride == 1; i++) memcpy(palette + 4 * i, colours + CHANNELS * i, CHANNELS);
    for (ptrdiff_t y = 0; y < target.height; y++) {
        const uint8_t *from = row_of(source, y);
        uint8_t *to = row_of(target, y);
        if (source.pixel_stride == 1) flatten_run(from, to, target.width, 1, palette);
        if (source.pixel_stride == 2) flatten_run(from, to, target.width, 2, colours);
        if (source.pixel_stride == 4) flatten_run(from, to, target.width, 4, colours);
    }
}

#if HAVE_AVX2

enum { RUN = 8, SPILL = 2 /* A run's last store reaches into this many more pixels. */ };

AVX2_INLINE __m256i blend_wide(__m256i values, __m256i background) {
    const __m256i alpha = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(values, 0xFF), 0xFF);
    const __m256i behind = _mm256_mullo_epi16(background, _mm256_sub_epi16(_mm256_set1_epi16(255), alpha));
    const __m256i sum = _mm256_add_epi16(_mm256_mullo_epi16(values, alpha), behind);
    return _mm256_mulhi_epu16(_mm256_add_epi16(sum, _mm256_set1_epi16(128)), _mm256_set1_epi16(257));
}

AVX2 void flatten_avx2(Picture source, Picture target, const uint8_t *colours) {
    if (source.pixel_stride != 4) {
        flatten_portable(source, target, colours);
        return;
    }
    const __m256i zero = _mm256_setzero_si256(), alphas = _mm256_slli_epi32(_mm256_set1_epi32(colours ? 255 : 0), 24);
    const __m256i background =
        colours ? _mm256_set1_epi64x(colours[0] | colours[1] << 16 | (int64_t)colours[2] << 32) : zero;
    const __m256i without_alpha =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    for (ptrdiff_t y = 0; y < target.height; y++) {
        const uint8_t *from = row_of(source, y);
        uint8_t *to = row_of(target, y);
        ptrdiff_t x = 0;
        for (; x + RUN + SPILL <= target.width; x += RUN, from += 4 * RUN, to += CHANNELS * RUN) {
            __m256i pixels = _mm256_loadu_si256((const __m256i *)from);
            if (!_mm256_testc_si256(pixels, alphas))
                pixels = _mm256_packus_epi16(blend_wide(_mm256_unpacklo_epi8(pixels, zero), background),
                                             blend_wide(_mm256_unpackhi_epi8(pixels, zero), background));
            pixels = _mm256_shuffle_epi8(pixels, without_alpha);
            _mm_storeu_si128((__m128i *)to, _mm256_castsi256_si128(pixels));
            _mm_storeu_si128((__m128i *)(to + CHANNELS * RUN / 2), _mm256_extracti128_si256(pixels, 1));
        }
        flatten_run(from, to, target.width - x, 4, colours);
    }
}

#endif
