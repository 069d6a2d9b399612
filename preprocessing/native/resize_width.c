/* The horizontal pass of a resize. The vector versions work on a band of rows, one in each lane. */
#include <stdlib.h>

#include "sums.h"

bool resize_width_portable(Picture source, Picture target, const Weights *weights) {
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
    return true;
}

#if HAVE_AVX2

enum {
    BAND = 8,
    BLOCK = 16, /* Bytes of each row that one transposition moves. */
    QUAD = 4,   /* The whole pixels among them. */
};

/* Two neighbouring pixels of each of the band's rows, in 16 bits. The first is at an even place. */
typedef struct {
    __m256i channels[CHANNELS];
} Pair;

typedef struct {
    uint8_t *rows[BAND];
} Band;

/* Past the picture's end, its last row repeats. */
static Band band_at(Picture picture, ptrdiff_t top) {
    Band band;
    for (int y = 0; y < BAND; y++) band.rows[y] = row_of(picture, smaller(top + y, picture.height - 1));
    return band;
}

/* Stands in for a row's end, which a whole block would overrun. */
static Band band_over(uint8_t spare[BAND][CHANNELS * BLOCK]) {
    return band_at((Picture){spare[0], BAND, BLOCK, CHANNELS * BLOCK, CHANNELS}, 0);
}

/* The 4 x 4 words in each half of the registers. */
AVX2_INLINE void transpose(__m256i words[4]) {
    __m256i a = _mm256_unpacklo_epi32(words[0], words[1]), b = _mm256_unpacklo_epi32(words[2], words[3]);
    __m256i c = _mm256_unpackhi_epi32(words[0], words[1]), d = _mm256_unpackhi_epi32(words[2], words[3]);
    words[0] = _mm256_unpacklo_epi64(a, b), words[1] = _mm256_unpackhi_epi64(a, b);
    words[2] = _mm256_unpacklo_epi64(c, d), words[3] = _mm256_unpackhi_epi64(c, d);
}

AVX2_INLINE void read_quad(const Band *band, ptrdiff_t offset, Pair pairs[2]) {
    /* A word for each channel, in which the first pair has the even bytes and the second the odd ones. */
    const __m256i by_channel =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11, -1, -1, -1, -1));
    __m256i words[4];
    for (int y = 0; y < 4; y++)
        words[y] = _mm256_shuffle_epi8(_mm256_loadu2_m128i((const __m128i *)(band->rows[y + 4] + offset),
                                                           (const __m128i *)(band->rows[y] + offset)),
                                       by_channel);
    transpose(words);
    for (int c = 0; c < CHANNELS; c++) {
        pairs[0].channels[c] = _mm256_and_si256(words[c], _mm256_set1_epi16(0xFF));
        pairs[1].channels[c] = _mm256_srli_epi16(words[c], 8);
    }
}

AVX2 static void read_band(Picture source, ptrdiff_t top, Pair *pairs) {
    const Band band = band_at(source, top), next = band_at(source, top + BAND);
    const ptrdiff_t length = source.width * CHANNELS;
    ptrdiff_t offset = 0;
    for (size_t turn = 0; offset + BLOCK <= length; offset += QUAD * CHANNELS, pairs += 2, turn += 2) {
        __builtin_prefetch(next.rows[turn % BAND] + offset, 0, 2);
        __builtin_prefetch(next.rows[turn % BAND + 1] + offset, 0, 2);
        read_quad(&band, offset, pairs);
    }
    uint8_t spare[BAND][CHANNELS * BLOCK] = {0};
    const Band end = band_over(spare);
    for (int y = 0; y < BAND; y++) memcpy(spare[y], band.rows[y] + offset, (size_t)(length - offset));
    read_quad(&end, 0, pairs);
    read_quad(&end, QUAD * CHANNELS, pairs + 2);
}

AVX2_INLINE void blend(const Pair *pairs, const Taps *taps, int bits, bool is_narrow, __m256i values[CHANNELS]) {
    const __m256i half = _mm256_set1_epi32(1 << (bits - 1));
    __m256i sums[CHANNELS] = {half, half, half};
    const Pair *pair = pairs + (taps->first >> 1);
    ptrdiff_t tap = -(taps->first & 1);
    do {
        for (int c = 0; c < CHANNELS; c++) sums[c] = add_pairs(sums[c], pair->channels[c], taps, tap, is_narrow);
    } while (pair++, (tap += 2) < taps->count);
    for (int c = 0; c < CHANNELS; c++) values[c] = _mm256_srai_epi32(sums[c], bits);
}

/* BLOCK pixels of each row. */
AVX2_INLINE void write_pixels(const __m256i *values, const Band *band, ptrdiff_t offset) {
    const __m256i by_row =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    for (int block = 0; block < CHANNELS; block++, offset += BLOCK) {
        __m256i words[4];
        for (int i = 0; i < 4; i++, values += 4) words[i] = _mm256_shuffle_epi8(to_bytes(values), by_row);
        transpose(words);
        for (int y = 0; y < 4; y++)
            _mm256_storeu2_m128i((__m128i *)(band->rows[y + 4] + offset), (__m128i *)(band->rows[y] + offset),
                                 words[y]);
    }
}

AVX2_INLINE void write_band(const Pair *pairs, Picture target, ptrdiff_t top, const Taps *taps, int bits,
                            bool is_narrow) {
    uint8_t spare[BAND][CHANNELS * BLOCK];
    const Band band = band_at(target, top), next = band_at(target, top + BAND), end = band_over(spare);
    __m256i values[BLOCK * CHANNELS] = {0};
    for (ptrdiff_t left = 0; left < target.width; left += BLOCK) {
        const ptrdiff_t count = smaller(BLOCK, target.width - left), offset = left * CHANNELS;
        for (int y = 0; y < BAND; y++) __builtin_prefetch(next.rows[y] + offset, 1, 2);
        for (ptrdiff_t x = 0; x < count; x++) blend(pairs, &taps[left + x], bits, is_narrow, &values[x * CHANNELS]);
        write_pixels(values, count == BLOCK ? &band : &end, count == BLOCK ? offset : 0);
        for (int y = 0; y < BAND && count < BLOCK; y++)
            memcpy(band.rows[y] + offset, spare[y], (size_t)count * CHANNELS);
    }
}

AVX2 bool resize_width_avx2(Picture source, Picture target, const Weights *weights) {
    /* The band of a very flat picture would be mostly repeats, and many times the picture's size. */
    if (source.height < BAND / 2) return resize_width_portable(source, target, weights);
    Pair *pairs = aligned_alloc(sizeof(__m256i), (size_t)(source.width / 2 + 2 * QUAD) * sizeof(Pair));
    if (!pairs) return false;
    for (ptrdiff_t top = 0; top < target.height; top += BAND) {
        read_band(source, top, pairs);
        if (weights->is_narrow)
            write_band(pairs, target, top, weights->taps, weights->bits, true);
        else
            write_band(pairs, target, top, weights->taps, MAX_WEIGHT_BITS, false);
    }
    free(pairs);
    return true;
}

#endif

#if HAVE_NEON

enum { BAND = 16 };

/* BAND x BAND bytes. Four perfect shuffles of the rows transpose them. */
INLINE void transpose(uint8_t *to, ptrdiff_t to_stride, const uint8_t *from, ptrdiff_t from_stride) {
    uint8x16_t rows[5][BAND];
    for (int y = 0; y < BAND; y++) rows[0][y] = vld1q_u8(from + y * from_stride);
#pragma GCC unroll 4
    for (int turn = 0; turn < 4; turn++)
        for (int y = 0; y < BAND / 2; y++) {
            rows[turn + 1][2 * y] = vzip1q_u8(rows[turn][y], rows[turn][y + BAND / 2]);
            rows[turn + 1][2 * y + 1] = vzip2q_u8(rows[turn][y], rows[turn][y + BAND / 2]);
        }
    for (int y = 0; y < BAND; y++) vst1q_u8(to + y * to_stride, rows[4][y]);
}

/* A transposed band has a row for each column of pixels, so the vertical pass can resize it. */
bool resize_width_neon(Picture source, Picture target, const Weights *weights) {
    const ptrdiff_t old_length = source.width * CHANNELS, new_length = target.width * CHANNELS;
    if (source.height < BAND || old_length < BAND || new_length < BAND)
        return resize_width_portable(source, target, weights);
    uint8_t *room = malloc((size_t)(old_length + new_length) * BAND);
    if (!room) return false;
    const Picture before = {room, source.width, BAND, BAND * CHANNELS, CHANNELS};
    const Picture after = {room + old_length * BAND, target.width, BAND, BAND * CHANNELS, CHANNELS};
    for (ptrdiff_t band = 0; band < source.height; band += BAND) {
        const ptrdiff_t top = smaller(band, source.height - BAND); /* Each last step overlaps the one before. */
        for (ptrdiff_t next = 0; next < old_length; next += BAND) {
            ptrdiff_t x = smaller(next, old_length - BAND);
            transpose(before.pixels + x * BAND, BAND, row_of(source, top) + x, source.row_stride);
        }
        resize_height_neon(before, after, weights);
        for (ptrdiff_t next = 0; next < new_length; next += BAND) {
            ptrdiff_t x = smaller(next, new_length - BAND);
            transpose(row_of(target, top) + x, target.row_stride, after.pixels + x * BAND, BAND);
        }
    }
    free(room);
    return true;
}

#endif
