/* The vertical pass of a resize: each output row blends a few whole source rows. resize_x86.h has the versions
 * for x86. */
#include "kernels.h"

/* The inner loops are ones that compilers vectorize. */
static void blend_portable(uint8_t *target, Picture source, const Taps *taps, int bits) {
    enum { RUN = 256 };
    const ptrdiff_t length = source.width * CHANNELS;
    for (ptrdiff_t start = 0; start < length; start += RUN) {
        ptrdiff_t run = smaller(RUN, length - start);
        int32_t sums[RUN];
        for (ptrdiff_t x = 0; x < run; x++) sums[x] = 1 << (bits - 1);
        for (ptrdiff_t tap = 0; tap < taps->count; tap++) {
            const uint8_t *line = row_of(source, taps->first + tap) + start;
            int32_t weight = taps->weights[tap];
            for (ptrdiff_t x = 0; x < run; x++) sums[x] += line[x] * weight;
        }
        for (ptrdiff_t x = 0; x < run; x++) target[start + x] = to_byte(sums[x], bits);
    }
}

bool resize_height_portable(Picture source, Picture target, const Weights *weights) {
    for (ptrdiff_t y = 0; y < target.height; y++)
        blend_portable(row_of(target, y), source, &weights->taps[y], weights->bits);
    return true;
}

#if HAVE_NEON

enum { VECTOR = 16 };

INLINE void add_products(int32x4_t sums[4], uint8x16_t bytes, int16_t weight) {
    int16x8_t left = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes)));
    int16x8_t right = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
    sums[0] = vmlal_n_s16(sums[0], vget_low_s16(left), weight), sums[1] = vmlal_high_n_s16(sums[1], left, weight);
    sums[2] = vmlal_n_s16(sums[2], vget_low_s16(right), weight), sums[3] = vmlal_high_n_s16(sums[3], right, weight);
}

/* For rows of at least VECTOR bytes. */
INLINE void blend_neon(uint8_t *restrict target, Picture source, Taps taps, int bits, bool is_narrow) {
    const ptrdiff_t length = source.width * CHANNELS;
    for (ptrdiff_t next = 0; next < length; next += VECTOR) {
        ptrdiff_t x = smaller(next, length - VECTOR); /* The last run overlaps the one before. */
        int32x4_t low[4] = {0}, high[4] = {0};
        for (ptrdiff_t tap = 0; tap < taps.count; tap++) {
            uint8x16_t bytes = vld1q_u8(row_of(source, taps.first + tap) + x);
            add_products(low, bytes, taps.low[tap]);
            if (!is_narrow) add_products(high, bytes, taps.high[tap]);
        }
        int16x4_t values[4];
        for (int i = 0; i < 4; i++) /* A shift by a negative count goes right, and this one rounds. */
            values[i] = vqmovn_s32(vrshlq_s32(vaddq_s32(low[i], vshlq_n_s32(high[i], LOW_BITS)), vdupq_n_s32(-bits)));
        uint8x8_t left = vqmovun_s16(vcombine_s16(values[0], values[1]));
        vst1q_u8(target + x, vqmovun_high_s16(left, vcombine_s16(values[2], values[3])));
    }
}

bool resize_height_neon(Picture source, Picture target, const Weights *weights) {
    if (source.width * CHANNELS < VECTOR) return resize_height_portable(source, target, weights);
    for (ptrdiff_t y = 0; y < target.height; y++)
        if (weights->is_narrow)
            blend_neon(row_of(target, y), source, weights->taps[y], weights->bits, true);
        else
            blend_neon(row_of(target, y), source, weights->taps[y], MAX_WEIGHT_BITS, false);
    return true;
}

#endif
