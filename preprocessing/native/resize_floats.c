/* A resize in float32, across and then down, rounded to bytes only at the end. floats.py gives the rule. */
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

enum { PIXEL = 4, RUN = 32 }; /* Floats that are blended together: a pixel with one to spare, and part of a row. */

/* Line n is at lines + (n & mask) * stride. The inner loops are ones that compilers vectorize. */
INLINE void blend(float *restrict sums, int run, const float *lines, ptrdiff_t mask, ptrdiff_t stride, Blends blends,
                  ptrdiff_t output) {
    const ptrdiff_t first = blends.spans[output][0], count = blends.spans[output][1];
    const float *weights = blends.weights + output * blends.most_taps;
    for (int i = 0; i < run; i++) sums[i] = lines[(first & mask) * stride + i] * weights[0];
    for (ptrdiff_t tap = 1; tap < count; tap++) {
        const float *line = lines + ((first + tap) & mask) * stride;
        if (tap <= ((count - 1) & ~3))
            for (int i = 0; i < run; i++) sums[i] += line[i] * weights[tap];
        else
            for (int i = 0; i < run; i++) sums[i] = fmaf(line[i], weights[tap], sums[i]);
    }
}

INLINE void blend_across(float *restrict output, float *restrict row, const uint8_t *bytes, ptrdiff_t length,
                         Blends columns) {
    for (ptrdiff_t x = 0; x < length; x++) row[x] = bytes[x];
    for (ptrdiff_t x = 0; x < columns.outputs; x++) {
        float sums[PIXEL];
        blend(sums, PIXEL, row, -1, CHANNELS, columns, x);
        for (int i = 0; i < PIXEL; i++) output[x * CHANNELS + i] = sums[i];
    }
}

INLINE bool resize(Picture source, Picture target, Blends rows, Blends columns) {
    const ptrdiff_t length = target.width * CHANNELS, stride = length + RUN;
    ptrdiff_t kept = 1; /* The last rows of the first pass, in a ring. */
    while (kept < rows.most_taps) kept *= 2;
    float *ring = calloc((size_t)((kept + 1) * stride + source.width * CHANNELS + PIXEL), sizeof *ring);
    if (!ring) return false;
    float *restrict sums = ring + kept * stride, *row = sums + stride;
    for (ptrdiff_t y = 0, next = rows.spans[0][0]; y < target.height; y++) {
        for (; next < rows.spans[y][0] + rows.spans[y][1]; next++)
            blend_across(ring + (next & (kept - 1)) * stride, row, row_of(source, next), source.width * CHANNELS,
                         columns);
        for (ptrdiff_t x = 0; x < length; x += RUN) blend(sums + x, RUN, ring + x, kept - 1, stride, rows, y);
        uint8_t *restrict bytes = row_of(target, y);
        /* A float of 2^23 has no room for a fraction, so adding it rounds half to even. */
        for (ptrdiff_t x = 0; x < length; x++) bytes[x] = (uint8_t)(int32_t)(sums[x] + 0x1p23f);
    }
    free(ring);
    return true;
}

bool resize_floats_portable(Picture source, Picture target, Blends rows, Blends columns) {
    return resize(source, target, rows, columns);
}

#if HAVE_AVX2

__attribute__((target("avx2,fma"))) bool resize_floats_avx2(Picture source, Picture target, Blends rows,
                                                            Blends columns) {
    return resize(source, target, rows, columns);
}

#endif
