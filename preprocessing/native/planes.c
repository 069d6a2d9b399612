/* Cuts a picture into tiles, and each tile into three planes, converting its bytes by a table. For floats,
 * memory is the limit, so only raw bytes have a vector version. */
#include <string.h>

#include "kernels.h"

/* One row of a tile. Its three planes lie `stride` apart. */
typedef void Split(uint8_t *values, ptrdiff_t stride, const uint8_t *pixels, ptrdiff_t width, const uint8_t *table,
                   size_t size);

static inline void split_portable(uint8_t *restrict values, ptrdiff_t stride, const uint8_t *restrict pixels,
                                  ptrdiff_t width, const uint8_t *restrict table, size_t size) {
    for (ptrdiff_t x = 0; x < width; x++, pixels += CHANNELS, values += size)
        for (size_t c = 0; c < CHANNELS; c++)
            memcpy(values + (ptrdiff_t)c * stride, table + (c * 256 + pixels[c]) * size, size);
}

/* These two are inlined for each size of value, so that the copies become single moves. */
__attribute__((always_inline)) static inline void fill(Picture source, ptrdiff_t top, ptrdiff_t left, uint8_t *tile,
                                                       const Tiles *tiles, const uint8_t *table, size_t size,
                                                       Split split) {
    const ptrdiff_t height = tiles->height, width = tiles->width, plane_stride = tiles->channel_stride;
    /* Small tiles lie one after another, and their rows are too short for the processor to read ahead. */
    const uint8_t *next = tile + tiles->strides[3];
    const ptrdiff_t share = tiles->counts[3] > 1 ? tiles->strides[3] / height : 0;
    for (ptrdiff_t y = 0; y < height; y++) {
        const uint8_t *pixels = row_of(source, top + y) + left * CHANNELS;
        __builtin_prefetch(pixels + 2 * CACHE_LINE);
        for (ptrdiff_t i = 0; i < share; i += CACHE_LINE) __builtin_prefetch(next + y * share + i, 1);
        split(tile + y * width * (ptrdiff_t)size, plane_stride, pixels, width, table, size);
    }
    for (int c = 0; c < CHANNELS; c++)
        for (ptrdiff_t copy = 1; copy < tiles->copies; copy++)
            memcpy(tile + c * plane_stride + copy * tiles->copy_stride, tile + c * plane_stride,
                   (size_t)(height * width) * size);
}

__attribute__((always_inline)) static inline void fill_all(Picture source, const Tiles *tiles, const uint8_t *table,
                                                           size_t size, Split split) {
    const ptrdiff_t *counts = tiles->counts, *strides = tiles->strides;
    for (ptrdiff_t row = 0; row < counts[0]; row++)
        for (ptrdiff_t column = 0; column < counts[1]; column++)
            for (ptrdiff_t down = 0; down < counts[2]; down++)
                for (ptrdiff_t across = 0; across < counts[3]; across++) {
                    uint8_t *tile = tiles->values + row * strides[0] + column * strides[1] + down * strides[2] +
                                    across * strides[3];
                    ptrdiff_t top = (row * counts[2] + down) * tiles->height;
                    ptrdiff_t left = (column * counts[3] + across) * tiles->width;
                    fill(source, top, left, tile, tiles, table, size, split);
                }
}

#if HAVE_AVX2

enum { RUN = 8 }; /* Pixels a step, read as two overlapping blocks of 16 bytes. */

/* For a width of at least RUN. */
AVX2_INLINE void split_raw_avx2(uint8_t *values, ptrdiff_t stride, const uint8_t *pixels, ptrdiff_t width,
                                const uint8_t *table, size_t size) {
    (void)table, (void)size;
    const __m128i first_four = _mm_setr_epi8(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, 0, 0, 0, 0);
    const __m128i last_four = _mm_add_epi8(first_four, _mm_set1_epi8(4));
    for (ptrdiff_t next = 0; next < width; next += RUN) {
        ptrdiff_t x = smaller(next, width - RUN); /* The last run overlaps the one before. */
        __m128i front = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(pixels + x * CHANNELS)), first_four);
        __m128i back = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(pixels + x * CHANNELS + 8)), last_four);
        __m128i red_green = _mm_unpacklo_epi32(front, back);
        _mm_storel_epi64((__m128i *)(values + x), red_green);
        _mm_storel_epi64((__m128i *)(values + stride + x), _mm_srli_si128(red_green, RUN));
        _mm_storel_epi64((__m128i *)(values + 2 * stride + x), _mm_unpackhi_epi32(front, back));
    }
}

static bool changes_nothing(const uint8_t *table) {
    for (int i = 0; i < CHANNELS * 256; i++)
        if (table[i] != i % 256) return false;
    return true;
}

AVX2 static void fill_raw_avx2(Picture source, const Tiles *tiles) { fill_all(source, tiles, NULL, 1, split_raw_avx2); }

#endif

void to_planes(Picture source, const Tiles *tiles, const uint8_t *table, Level level) {
#if HAVE_AVX2
    if (level == LEVEL_AVX2 && tiles->value_bytes == 1 && tiles->width >= RUN && changes_nothing(table)) {
        fill_raw_avx2(source, tiles);
        return;
    }
#endif
    (void)level;
    if (tiles->value_bytes == 4)
        fill_all(source, tiles, table, 4, split_portable);
    else if (tiles->value_bytes == 2)
        fill_all(source, tiles, table, 2, split_portable);
    else
        fill_all(source, tiles, table, 1, split_portable);
}
