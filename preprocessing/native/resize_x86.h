/* Both passes of a resize, for vectors of any number of 128-bit lanes. The file that includes this defines Vector,
 * its TARGET, V to name its intrinsics, and the few steps that differ. A lane holds four rows of a band, so
 * load_lanes and store_lanes take every fourth row. */
#include <stdlib.h>
#include <string.h>

enum {
    VECTOR = sizeof(Vector),
    BAND = VECTOR / 4, /* The rows that the horizontal pass takes at once, one in each 32-bit word. */
    BLOCK = 16,        /* Bytes of each row that one transposition moves. */
    QUAD = 4,          /* The whole pixels among them. */
};

/* One multiply takes two taps, in 16 bits, which is why a wide weight comes in two halves. */
typedef struct {
    Vector low, high;
} Sums;

TARGET INLINE Sums start_sums(int bits) { return (Sums){V(set1_epi32)(1 << (bits - 1)), V(set1_epi32)(0)}; }

TARGET INLINE Vector two_weights(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return V(set1_epi32)(both);
}

TARGET INLINE Vector joined(Sums sums) { return V(add_epi32)(sums.low, V(slli_epi32)(sums.high, LOW_BITS)); }

/* Each word of `pairs` holds the values for `tap` and the one after it. */
TARGET INLINE void add_pairs(Sums *sums, Vector pairs, const Taps *taps, ptrdiff_t tap, bool is_narrow) {
    sums->low = add_products(sums->low, pairs, two_weights(taps->low + tap));
    if (is_narrow) return;
    sums->high = add_products(sums->high, pairs, two_weights(taps->high + tap));
    if (VECTOR < 64) *sums = (Sums){joined(*sums), V(set1_epi32)(0)}; /* AVX2 lacks the registers to keep both. */
}

TARGET INLINE Vector to_values(Sums sums, int bits) { return V(srav_epi32)(joined(sums), V(set1_epi32)(bits)); }

TARGET INLINE Vector to_bytes(const Vector values[4]) {
    return V(packus_epi16)(V(packs_epi32)(values[0], values[1]), V(packs_epi32)(values[2], values[3]));
}

/* The vertical pass, for rows of at least VECTOR bytes. */

TARGET INLINE void blend_rows(uint8_t *restrict target, Picture source, Taps taps, int bits, bool is_narrow) {
    const Vector zero = V(set1_epi32)(0);
    const ptrdiff_t length = source.width * CHANNELS;
    for (ptrdiff_t next = 0; next < length; next += VECTOR) {
        ptrdiff_t x = smaller(next, length - VECTOR), tap = 0; /* The last run overlaps the one before. */
        Sums sums[4] = {start_sums(bits), start_sums(bits), start_sums(bits), start_sums(bits)};
        const uint8_t *upper = row_of(source, taps.first) + x;
        /* The rows that the next outputs add, which would otherwise come from memory while the sums wait. */
        __builtin_prefetch(upper + taps.count * source.row_stride, 0, 2);
        __builtin_prefetch(upper + (taps.count + 1) * source.row_stride, 0, 2);
        __builtin_prefetch(target + x + 16 * CACHE_LINE, 1);
        do {
            Vector one, two;
            memcpy(&one, upper, VECTOR);
            memcpy(&two, tap + 1 < taps.count ? upper + source.row_stride : upper, VECTOR);
            Vector left = V(unpacklo_epi8)(one, two), right = V(unpackhi_epi8)(one, two);
            Vector pairs[4] = {V(unpacklo_epi8)(left, zero), V(unpackhi_epi8)(left, zero),
                               V(unpacklo_epi8)(right, zero), V(unpackhi_epi8)(right, zero)};
            for (int i = 0; i < 4; i++) add_pairs(&sums[i], pairs[i], &taps, tap, is_narrow);
        } while (upper += 2 * source.row_stride, (tap += 2) < taps.count);
        Vector values[4];
        for (int i = 0; i < 4; i++) values[i] = to_values(sums[i], bits);
        Vector bytes = to_bytes(values);
        memcpy(target + x, &bytes, VECTOR);
    }
}

TARGET static bool resize_height(Picture source, Picture target, const Weights *weights) {
    for (ptrdiff_t y = 0; y < target.height; y++)
        if (weights->is_narrow)
            blend_rows(row_of(target, y), source, weights->taps[y], weights->bits, true);
        else
            blend_rows(row_of(target, y), source, weights->taps[y], MAX_WEIGHT_BITS, false);
    return true;
}

/* The horizontal pass. */

/* Two neighbouring pixels of each of the band's rows, in 16 bits. The first is at an even place. */
typedef struct {
    Vector channels[CHANNELS];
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

/* The 4 x 4 words in each lane. */
TARGET INLINE void transpose(Vector words[4]) {
    Vector a = V(unpacklo_epi32)(words[0], words[1]), b = V(unpacklo_epi32)(words[2], words[3]);
    Vector c = V(unpackhi_epi32)(words[0], words[1]), d = V(unpackhi_epi32)(words[2], words[3]);
    words[0] = V(unpacklo_epi64)(a, b), words[1] = V(unpackhi_epi64)(a, b);
    words[2] = V(unpacklo_epi64)(c, d), words[3] = V(unpackhi_epi64)(c, d);
}

TARGET INLINE void read_quad(const Band *band, ptrdiff_t offset, Pair pairs[2]) {
    /* A word for each channel, in which the first pair has the even bytes and the second the odd ones. */
    const Vector by_channel = in_each_lane(_mm_setr_epi8(0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11, -1, -1, -1, -1));
    Vector words[4];
    for (int y = 0; y < 4; y++) words[y] = V(shuffle_epi8)(load_lanes(band->rows + y, offset), by_channel);
    transpose(words);
    for (int c = 0; c < CHANNELS; c++) {
        pairs[0].channels[c] = words[c] & V(set1_epi16)(0xFF);
        pairs[1].channels[c] = V(srli_epi16)(words[c], 8);
    }
}

TARGET static void read_band(Picture source, ptrdiff_t top, Pair *pairs) {
    const Band band = band_at(source, top), next = band_at(source, top + BAND);
    const ptrdiff_t length = source.width * CHANNELS;
    ptrdiff_t offset = 0;
    for (size_t turn = 0; offset + BLOCK <= length; offset += QUAD * CHANNELS, pairs += 2, turn += BAND / 4) {
        for (size_t y = 0; y < BAND / 4; y++) __builtin_prefetch(next.rows[turn % BAND + y] + offset, 0, 2);
        read_quad(&band, offset, pairs);
    }
    uint8_t spare[BAND][CHANNELS * BLOCK] = {0};
    const Band end = band_over(spare);
    for (int y = 0; y < BAND; y++) memcpy(spare[y], band.rows[y] + offset, (size_t)(length - offset));
    read_quad(&end, 0, pairs);
    read_quad(&end, QUAD * CHANNELS, pairs + 2);
}

TARGET INLINE void blend(const Pair *pairs, const Taps *taps, int bits, bool is_narrow, Vector values[CHANNELS]) {
    Sums sums[CHANNELS] = {start_sums(bits), start_sums(bits), start_sums(bits)};
    const Pair *pair = pairs + (taps->first >> 1);
    ptrdiff_t tap = -(taps->first & 1);
    do {
        for (int c = 0; c < CHANNELS; c++) add_pairs(&sums[c], pair->channels[c], taps, tap, is_narrow);
    } while (pair++, (tap += 2) < taps->count);
    for (int c = 0; c < CHANNELS; c++) values[c] = to_values(sums[c], bits);
}

/* BLOCK pixels of each row. */
TARGET INLINE void write_pixels(const Vector *values, const Band *band, ptrdiff_t offset) {
    const Vector by_row = in_each_lane(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    for (int block = 0; block < CHANNELS; block++, offset += BLOCK) {
        Vector words[4];
        for (int i = 0; i < 4; i++, values += 4) words[i] = V(shuffle_epi8)(to_bytes(values), by_row);
        transpose(words);
        for (int y = 0; y < 4; y++) store_lanes(band->rows + y, offset, words[y]);
    }
}

TARGET INLINE void write_band(const Pair *pairs, Picture target, ptrdiff_t top, const Taps *taps, int bits,
                              bool is_narrow) {
    uint8_t spare[BAND][CHANNELS * BLOCK];
    const Band band = band_at(target, top), next = band_at(target, top + BAND), end = band_over(spare);
    Vector values[BLOCK * CHANNELS] = {0};
    for (ptrdiff_t left = 0; left < target.width; left += BLOCK) {
        const ptrdiff_t count = smaller(BLOCK, target.width - left), offset = left * CHANNELS;
        for (int y = 0; y < BAND; y++) __builtin_prefetch(next.rows[y] + offset, 1, 2);
        for (ptrdiff_t x = 0; x < count; x++) blend(pairs, &taps[left + x], bits, is_narrow, &values[x * CHANNELS]);
        write_pixels(values, count == BLOCK ? &band : &end, count == BLOCK ? offset : 0);
        for (int y = 0; y < BAND && count < BLOCK; y++)
            memcpy(band.rows[y] + offset, spare[y], (size_t)count * CHANNELS);
    }
}

TARGET static bool resize_width(Picture source, Picture target, const Weights *weights) {
    Pair *pairs = aligned_alloc(VECTOR, (size_t)(source.width / 2 + 2 * QUAD) * sizeof(Pair));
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
