/* One pass of a separable resize: weighted sums in 32 bits, rounded to 8. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static inline uint8_t to_byte(int32_t sum, int bits) {
    int32_t value = sum >> bits;
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

/* Blends lines of `length` bytes that lie `stride` apart. The inner loops are ones that compilers
 * vectorize. */
static void blend_portable(uint8_t *target, const uint8_t *lines, ptrdiff_t stride, ptrdiff_t length,
                           const Taps *taps, int bits) {
    enum { RUN = 256 };
    for (ptrdiff_t start = 0; start < length; start += RUN) {
        ptrdiff_t run = smaller(RUN, length - start);
        int32_t sums[RUN];
        for (ptrdiff_t x = 0; x < run; x++) sums[x] = 1 << (bits - 1);
        for (ptrdiff_t tap = 0; tap < taps->count; tap++) {
            const uint8_t *line = lines + (taps->first + tap) * stride + start;
            int32_t weight = taps->weights[tap];
            for (ptrdiff_t x = 0; x < run; x++) sums[x] += line[x] * weight;
        }
        for (ptrdiff_t x = 0; x < run; x++) target[start + x] = to_byte(sums[x], bits);
    }
}

static void resize_width_portable(Picture source, Picture target, const Weights *weights) {
    const int bits = weights->bits, half = 1 << (bits - 1);
    for (ptrdiff_t y = 0; y < target.height; y++) {
        uint8_t *output = row_of(target, y);
        for (ptrdiff_t x = 0; x < target.width; x++) {
            const Taps *taps = &weights->taps[x];
            const uint8_t *pixel = row_of(source, y) + taps->first * CHANNELS;
            int32_t sums[CHANNELS] = {half, half, half};
            for (ptrdiff_t tap = 0; tap < taps->count; tap++, pixel += CHANNELS)
                for (int c = 0; c < CHANNELS; c++) sums[c] += pixel[c] * taps->weights[tap];
            for (int c = 0; c < CHANNELS; c++) *output++ = to_byte(sums[c], bits);
        }
    }
}

#if HAVE_AVX2

enum {
    VECTOR = 32,   /* Bytes in a register, and so rows in a band. */
    BLOCK = 16,    /* Columns that one transposition moves. */
    TILE = 64,     /* Pixels of a band's output that are turned back together. */
};

AVX2 static inline __m256i load_pair(const int16_t *pair) {
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return _mm256_set1_epi32(both);
}

/* blend_portable for a length of at least VECTOR. Each multiply takes two lines at once, in 16 bits,
 * which is why a wide weight comes in two halves. */
AVX2 __attribute__((always_inline)) static inline void
blend_by(uint8_t *target, const uint8_t *lines, ptrdiff_t stride, ptrdiff_t length, const Taps *taps, int bits,
         bool is_narrow) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (bits - 1));
    const ptrdiff_t count = taps->count;
    const int16_t *low_weights = taps->low, *high_weights = taps->high;
    lines += taps->first * stride;

    for (ptrdiff_t next = 0; next < length; next += VECTOR) {
        ptrdiff_t x = smaller(next, length - VECTOR); /* The last run overlaps the one before. */
        __m256i sums[4] = {half, half, half, half};
        for (ptrdiff_t tap = 0; tap < count; tap += 2) {
            const uint8_t *line = lines + tap * stride + x;
            __m256i one = _mm256_loadu_si256((const __m256i *)line);
            __m256i two = _mm256_loadu_si256((const __m256i *)(tap + 1 < count ? line + stride : line));
            __m256i left = _mm256_unpacklo_epi8(one, two), right = _mm256_unpackhi_epi8(one, two);
            __m256i pairs[4] = {_mm256_unpacklo_epi8(left, zero), _mm256_unpackhi_epi8(left, zero),
                                _mm256_unpacklo_epi8(right, zero), _mm256_unpackhi_epi8(right, zero)};
            __m256i low_pair = load_pair(low_weights + tap), high_pair = load_pair(high_weights + tap);
            for (int i = 0; i < 4; i++) {
                __m256i low = _mm256_madd_epi16(pairs[i], low_pair);
                __m256i high = _mm256_slli_epi32(_mm256_madd_epi16(pairs[i], high_pair), LOW_BITS);
                sums[i] = _mm256_add_epi32(sums[i], is_narrow ? low : _mm256_add_epi32(low, high));
            }
        }
        for (int i = 0; i < 4; i++) sums[i] = _mm256_srai_epi32(sums[i], bits);
        _mm256_storeu_si256((__m256i *)(target + x),
                            _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                                _mm256_packs_epi32(sums[2], sums[3])));
    }
}

AVX2 static inline void blend_avx2(uint8_t *target, const uint8_t *lines, ptrdiff_t stride, ptrdiff_t length,
                                   const Weights *weights, ptrdiff_t output) {
    if (weights->is_narrow)
        blend_by(target, lines, stride, length, &weights->taps[output], weights->bits, true);
    else
        blend_by(target, lines, stride, length, &weights->taps[output], MAX_WEIGHT_BITS, false);
}

AVX2 static void resize_height_avx2(Picture source, Picture target, const Weights *weights) {
    for (ptrdiff_t y = 0; y < target.height; y++)
        blend_avx2(row_of(target, y), source.pixels, source.row_stride, target.width * CHANNELS, weights, y);
}

/* Transposes the 16 x 16 bytes in each half of the registers: four perfect shuffles. */
AVX2 static inline void transpose(__m256i block[BLOCK]) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m256i mixed[BLOCK];
        for (int i = 0; i < BLOCK / 2; i++) {
            mixed[2 * i] = _mm256_unpacklo_epi8(block[i], block[i + BLOCK / 2]);
            mixed[2 * i + 1] = _mm256_unpackhi_epi8(block[i], block[i + BLOCK / 2]);
        }
        for (int i = 0; i < BLOCK; i++) block[i] = mixed[i];
    }
}

/* columns[x] gets byte x of each of the band's rows. Past the picture's end its last row repeats. */
AVX2 static void band_to_columns(Picture source, ptrdiff_t top, __m256i *columns) {
    const uint8_t *rows[VECTOR];
    for (int y = 0; y < VECTOR; y++) rows[y] = row_of(source, smaller(top + y, source.height - 1));
    ptrdiff_t length = source.width * CHANNELS;
    for (ptrdiff_t next = 0; next < length; next += BLOCK) {
        ptrdiff_t x = smaller(next, length - BLOCK);
        __m256i block[BLOCK];
        for (int y = 0; y < BLOCK; y++)
            block[y] = _mm256_loadu2_m128i((const __m128i *)(rows[y + BLOCK] + x),
                                           (const __m128i *)(rows[y] + x));
        transpose(block);
        for (int i = 0; i < BLOCK; i++) columns[x + i] = block[i];
    }
}

/* Goes through a buffer, since short writes to 32 distant rows evict one another from the cache. */
AVX2 static void tile_to_band(const __m256i *tile, Picture target, ptrdiff_t top, ptrdiff_t left) {
    uint8_t rows[VECTOR][TILE * CHANNELS];
    ptrdiff_t length = smaller(TILE, target.width - left) * CHANNELS;
    for (ptrdiff_t x = 0; x < length; x += BLOCK) {
        __m256i block[BLOCK];
        for (int i = 0; i < BLOCK; i++) block[i] = tile[x + i];
        transpose(block);
        for (int y = 0; y < BLOCK; y++)
            _mm256_storeu2_m128i((__m128i *)&rows[y + BLOCK][x], (__m128i *)&rows[y][x], block[y]);
    }
    for (ptrdiff_t y = 0; y < smaller(VECTOR, target.height - top); y++)
        memcpy(row_of(target, top + y) + left * CHANNELS, rows[y], (size_t)length);
}

/* Turned on its side, a band's column of pixels is a line of 96 bytes, and the pass is a vertical one. */
AVX2 static bool resize_width_avx2(Picture source, Picture target, const Weights *weights) {
    enum { LINE = VECTOR * CHANNELS };
    __m256i *columns = aligned_alloc(VECTOR, (size_t)source.width * LINE);
    if (!columns) return false;
    __m256i tile[TILE * CHANNELS] = {0};
    for (ptrdiff_t top = 0; top < target.height; top += VECTOR) {
        band_to_columns(source, top, columns);
        for (ptrdiff_t left = 0; left < target.width; left += TILE) {
            for (ptrdiff_t x = 0; x < smaller(TILE, target.width - left); x++)
                blend_avx2((uint8_t *)&tile[x * CHANNELS], (const uint8_t *)columns, LINE, LINE, weights, left + x);
            tile_to_band(tile, target, top, left);
        }
    }
    free(columns);
    return true;
}

#endif

void resize_height(Picture source, Picture target, const Weights *weights, Level level) {
#if HAVE_AVX2
    if (level == LEVEL_AVX2 && target.width * CHANNELS >= VECTOR) {
        resize_height_avx2(source, target, weights);
        return;
    }
#endif
    (void)level;
    for (ptrdiff_t y = 0; y < target.height; y++)
        blend_portable(row_of(target, y), source.pixels, source.row_stride, target.width * CHANNELS,
                       &weights->taps[y], weights->bits);
}

bool resize_width(Picture source, Picture target, const Weights *weights, Level level) {
#if HAVE_AVX2
    /* A band of a very flat picture would be mostly repeats, and many times the picture's size. */
    if (level == LEVEL_AVX2 && source.width * CHANNELS >= BLOCK && source.height >= VECTOR / 4)
        return resize_width_avx2(source, target, weights);
#endif
    (void)level;
    resize_width_portable(source, target, weights);
    return true;
}
