/* Undoes PNG's filters, in place. Each byte was stored as its difference from a guess, which is made from the same
 * channel of the pixels to the left, above, and in the corner between those. Outside the picture they are zero. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };

/* Whichever neighbour is nearest to left + above - corner. */
INLINE int paeth(int left, int above, int corner) {
    const int to_left = abs(above - corner), to_above = abs(left - corner), to_corner = abs(left + above - 2 * corner);
    /* Masks, because in a photo no branch here can be predicted. */
    const int other = corner ^ ((above ^ corner) & -(to_above <= to_corner));
    return other ^ ((left ^ other) & -((to_left <= to_above) & (to_left <= to_corner)));
}

/* Bytes start .. end of a row. `above` is NULL for the first row. */
INLINE void add_guesses(int filter, uint8_t *row, const uint8_t *above, ptrdiff_t start, ptrdiff_t end, int channels) {
    for (ptrdiff_t x = start; x < end; x++) {
        const int left = x >= channels ? row[x - channels] : 0, up = above ? above[x] : 0;
        const int corner = above && x >= channels ? above[x - channels] : 0;
        const int guess = filter == SUB       ? left
                          : filter == UP      ? up
                          : filter == AVERAGE ? (left + up) >> 1
                                              : paeth(left, up, corner);
        row[x] = (uint8_t)(row[x] + guess);
    }
}

/* Each filter gets a loop of its own. False for a filter that PNG does not have. */
INLINE bool finish_row(int filter, uint8_t *row, const uint8_t *above, ptrdiff_t start, ptrdiff_t end, int channels) {
    if (filter == SUB) add_guesses(SUB, row, above, start, end, channels);
    if (filter == UP && above) add_guesses(UP, row, above, start, end, channels);
    if (filter == AVERAGE) add_guesses(AVERAGE, row, above, start, end, channels);
    if (filter == PAETH) add_guesses(PAETH, row, above, start, end, channels);
    return filter <= PAETH;
}

bool unfilter_portable(uint8_t *rows, ptrdiff_t height, ptrdiff_t length, int channels) {
    for (ptrdiff_t y = 0; y < height; y++) {
        uint8_t *row = rows + y * (1 + length) + 1;
        if (!finish_row(row[-1], row, y ? row - 1 - length : NULL, 0, length, channels)) return false;
    }
    return true;
}

#if HAVE_AVX2

enum { BLOCK = 16 };

AVX2_INLINE __m128i load(const uint8_t *bytes) { return _mm_loadu_si128((const __m128i *)bytes); }

/* A running sum for each channel. Like the next, it gives the number of bytes that it has done. */
AVX2_INLINE ptrdiff_t start_sub(uint8_t *row, ptrdiff_t length, int channels) {
    const __m128i places = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    uint8_t last_of_channel[BLOCK];
    for (int i = 0; i < BLOCK; i++) last_of_channel[i] = (uint8_t)(BLOCK - channels + i % channels);
    __m128i done = _mm_setzero_si128();
    ptrdiff_t x = 0;
    for (; x + BLOCK <= length; x += BLOCK) {
        __m128i sums = load(row + x);
        for (int shift = channels; shift < BLOCK; shift *= 2) /* A negative place gives zero. */
            sums = _mm_add_epi8(sums, _mm_shuffle_epi8(sums, _mm_sub_epi8(places, _mm_set1_epi8((char)shift))));
        done = _mm_add_epi8(sums, _mm_shuffle_epi8(done, load(last_of_channel)));
        _mm_storeu_si128((__m128i *)(row + x), done);
    }
    return x;
}

/* Four bytes, whatever the channels, in 16 bits each. */
AVX2_INLINE __m128i load_pixel(const uint8_t *bytes) { return _mm_cvtepu8_epi16(_mm_loadu_si32(bytes)); }

/* The same choice as paeth, by where 3 * corner - left - above lies, which leaves fewer steps waiting for `left`. */
AVX2_INLINE __m128i paeth_avx2(__m128i left, __m128i above, __m128i corner) {
    const __m128i place = _mm_sub_epi16(_mm_sub_epi16(_mm_mullo_epi16(corner, _mm_set1_epi16(3)), above), left);
    const __m128i low = _mm_min_epi16(left, above), high = _mm_max_epi16(left, above);
    const __m128i other = _mm_blendv_epi8(low, corner, _mm_cmpgt_epi16(high, place));
    return _mm_blendv_epi8(high, other, _mm_cmpgt_epi16(place, low));
}

AVX2_INLINE bool is_zero(const uint8_t *bytes, int blocks) {
    __m128i any = _mm_setzero_si128();
    for (int i = 0; i < blocks; i++) any = _mm_or_si128(any, load(bytes + i * BLOCK));
    return _mm_testz_si128(any, any);
}

/* AVERAGE or PAETH. Each pixel waits for the last, so only its channels go side by side. */
AVX2_INLINE ptrdiff_t start_by_pixel(int filter, uint8_t *row, const uint8_t *above, ptrdiff_t length, int channels) {
    const int run = BLOCK * channels, same = (1 << 2 * channels) - 1;
    __m128i left = _mm_setzero_si128(), corner = left;
    ptrdiff_t x = 0;
    for (; x + run + 4 <= length; x += run) {
        /* Where left equals corner, Paeth guesses the pixel above, and goes on doing so while that is right. Most of
         * a screenshot is such runs. */
        if (filter == PAETH && (_mm_movemask_epi8(_mm_cmpeq_epi16(left, corner)) & same) == same &&
            is_zero(row + x, channels)) {
            memcpy(row + x, above + x, (size_t)run);
            left = corner = load_pixel(above + x + run - channels);
            continue;
        }
        for (ptrdiff_t at = x; at < x + run; at += channels) {
            const __m128i up = load_pixel(above + at);
            const __m128i guess =
                filter == PAETH ? paeth_avx2(left, up, corner) : _mm_srli_epi16(_mm_add_epi16(left, up), 1);
            left = _mm_add_epi8(guess, load_pixel(row + at)), corner = up;
            const int pixel = _mm_cvtsi128_si32(_mm_packus_epi16(left, left));
            memcpy(row + at, &pixel, (size_t)channels);
        }
    }
    return x;
}

AVX2_INLINE bool unfilter_rows(uint8_t *rows, ptrdiff_t height, ptrdiff_t length, int channels) {
    for (ptrdiff_t y = 0; y < height; y++) {
        uint8_t *row = rows + y * (1 + length) + 1;
        const uint8_t *above = y ? row - 1 - length : NULL;
        const int filter = row[-1];
        ptrdiff_t done = 0; /* The compiler makes vectors of UP by itself. */
        if (filter == SUB) done = start_sub(row, length, channels);
        if (filter == AVERAGE && above) done = start_by_pixel(AVERAGE, row, above, length, channels);
        if (filter == PAETH && above) done = start_by_pixel(PAETH, row, above, length, channels);
        if (!finish_row(filter, row, above, done, length, channels)) return false;
    }
    return true;
}

AVX2 bool unfilter_avx2(uint8_t *rows, ptrdiff_t height, ptrdiff_t length, int channels) {
    switch (channels) {
    case 1: return unfilter_rows(rows, height, length, 1);
    case 2: return unfilter_rows(rows, height, length, 2);
    case 3: return unfilter_rows(rows, height, length, 3);
    default: return unfilter_rows(rows, height, length, 4);
    }
}

#endif
