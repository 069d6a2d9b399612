/* The horizontal pass of a resize. resize_x86.h has the versions for x86. */
#include <stdlib.h>

#include "kernels.h"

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
