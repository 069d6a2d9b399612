/* Cuts a picture into square patches, converting each byte to a bfloat16 on the way. */
#include <string.h>

#include "kernels.h"

typedef void Convert(uint16_t *target, const uint8_t *source, ptrdiff_t pixels, const Conversion *conversion);

static inline void convert_portable(uint16_t *restrict target, const uint8_t *restrict source,
                                    ptrdiff_t pixels, const Conversion *restrict conversion) {
    for (ptrdiff_t i = 0; i < pixels * CHANNELS; i += CHANNELS)
        for (int c = 0; c < CHANNELS; c++) target[i + c] = conversion->table[c][source[i + c]];
}

static inline void pad(uint16_t *target, ptrdiff_t pixels, const Conversion *conversion) {
    for (ptrdiff_t i = 0; i < pixels * CHANNELS; i += CHANNELS)
        for (int c = 0; c < CHANNELS; c++) target[i + c] = conversion->table[c][PADDING];
}

/* Reads the picture row by row: going patch by patch took three times as long at a width of 2048,
 * whose rows share cache sets. It is inlined into each caller, so that `convert` is inlined too. */
__attribute__((always_inline)) static inline void
cut(Picture source, uint16_t *patches, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t patch_size,
    const Conversion *conversion, Convert convert) {
    const ptrdiff_t line = patch_size * CHANNELS, patch = patch_size * line;
    for (ptrdiff_t y = 0; y < rows * patch_size; y++) {
        uint16_t *first = patches + y / patch_size * columns * patch + y % patch_size * line;
        for (ptrdiff_t column = 0; column < columns; column++) {
            uint16_t *target = first + column * patch;
            ptrdiff_t left = column * patch_size, inside = 0;
            if (y < source.height && left < source.width) {
                inside = smaller(patch_size, source.width - left);
                convert(target, row_of(source, y) + left * CHANNELS, inside, conversion);
            }
            pad(target + inside * CHANNELS, patch_size - inside, conversion);
        }
    }
}

#if HAVE_AVX2

enum { RUN = 8 }; /* Pixels a step: three registers of floats, after which the channels line up again. */

/* Arithmetic is several times faster than AVX2's gathers from the table. */
AVX2 static inline void convert_avx2(uint16_t *restrict target, const uint8_t *restrict source,
                                     ptrdiff_t pixels, const Conversion *restrict conversion) {
    if (pixels < RUN) {
        convert_portable(target, source, pixels, conversion);
        return;
    }
    __m256 slope[CHANNELS], offset[CHANNELS];
    for (int part = 0; part < CHANNELS; part++) {
        int a = part * RUN % CHANNELS, b = (a + 1) % CHANNELS, c = (a + 2) % CHANNELS;
        const float *s = conversion->slope, *o = conversion->offset;
        slope[part] = _mm256_setr_ps(s[a], s[b], s[c], s[a], s[b], s[c], s[a], s[b]);
        offset[part] = _mm256_setr_ps(o[a], o[b], o[c], o[a], o[b], o[c], o[a], o[b]);
    }
    for (ptrdiff_t next = 0; next < pixels; next += RUN) {
        ptrdiff_t i = smaller(next, pixels - RUN) * CHANNELS; /* The last run overlaps the one before. */
        __m256i bits[CHANNELS];
        for (int part = 0; part < CHANNELS; part++) {
            __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(source + i + part * RUN)));
            __m256 value = _mm256_add_ps(_mm256_mul_ps(_mm256_cvtepi32_ps(bytes), slope[part]), offset[part]);
            bits[part] = _mm256_srli_epi32(
                _mm256_add_epi32(_mm256_castps_si256(value), _mm256_set1_epi32(0x8000)), 16);
        }
        __m256i front = _mm256_permute4x64_epi64(_mm256_packus_epi32(bits[0], bits[1]), 0xD8);
        __m256i back = _mm256_permute4x64_epi64(_mm256_packus_epi32(bits[2], bits[2]), 0xD8);
        _mm256_storeu_si256((__m256i *)(target + i), front);
        _mm_storeu_si128((__m128i *)(target + i + 2 * RUN), _mm256_castsi256_si128(back));
    }
}

AVX2 static bool shortcut_is_exact(const Conversion *conversion) {
    uint8_t greys[256 * CHANNELS];
    uint16_t by_table[256 * CHANNELS], by_shortcut[256 * CHANNELS];
    for (int i = 0; i < 256 * CHANNELS; i++) greys[i] = (uint8_t)(i / CHANNELS);
    convert_portable(by_table, greys, 256, conversion);
    convert_avx2(by_shortcut, greys, 256, conversion);
    return memcmp(by_table, by_shortcut, sizeof by_table) == 0;
}

AVX2 static void patchify_avx2(Picture source, uint16_t *patches, ptrdiff_t rows, ptrdiff_t columns,
                               ptrdiff_t patch_size, const Conversion *conversion) {
    /* No store can reach a local copy, so its constants stay in registers. */
    const Conversion local = *conversion;
    cut(source, patches, rows, columns, patch_size, &local, convert_avx2);
}

#endif

void patchify(Picture source, uint16_t *patches, ptrdiff_t rows, ptrdiff_t columns,
              ptrdiff_t patch_size, const Conversion *conversion, Level level) {
#if HAVE_AVX2
    if (level == LEVEL_AVX2 && shortcut_is_exact(conversion)) {
        patchify_avx2(source, patches, rows, columns, patch_size, conversion);
        return;
    }
#endif
    (void)level;
    cut(source, patches, rows, columns, patch_size, conversion, convert_portable);
}
