/* Brings HDR or a wide gamut to sRGB. Each step is a loop over a short run, so that the compiler makes vectors of the
 * arithmetic between the look-ups. */
#include <string.h>

#include "kernels.h"

enum { RUN = 256 };

INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

/* As whole numbers, the bits of positive floats are in their order, and those of negative ones are below them all. */
INLINE int32_t bucket_of(int32_t bits) {
    const int32_t bucket = (larger(bits, FIRST_BUCKET << BUCKET_SHIFT) >> BUCKET_SHIFT) - FIRST_BUCKET;
    return bucket < BUCKETS - 1 ? bucket : BUCKETS - 1;
}

INLINE float sample_at(const uint8_t *at, bool is_deep) {
    uint16_t deep;
    if (is_deep) memcpy(&deep, at, sizeof deep);
    return is_deep ? deep : *at;
}

INLINE void read_as(const uint8_t *restrict from, float *restrict to, ptrdiff_t count, ptrdiff_t step, int shift,
                    bool is_deep) {
    for (ptrdiff_t x = 0; x <= (count - 1) >> shift; x++)
        for (int copy = 0; copy < 1 << shift; copy++) to[(x << shift) + copy] = sample_at(from + x * step, is_deep);
}

INLINE void read_run(const Plane *plane, ptrdiff_t y, ptrdiff_t left, ptrdiff_t count, float *to) {
    const ptrdiff_t step = plane->step;
    const uint8_t *from = plane->samples + (y >> plane->row_shift) * plane->row_stride;
    from += (left >> plane->column_shift) * step;
    if (plane->is_deep && step == 2 && plane->column_shift == 0)
        read_as(from, to, count, 2, 0, true);
    else if (plane->is_deep && step == 2 && plane->column_shift == 1)
        read_as(from, to, count, 2, 1, true);
    else if (!plane->is_deep && plane->column_shift == 0)
        read_as(from, to, count, step, 0, false);
    else if (!plane->is_deep && step == 1 && plane->column_shift == 1)
        read_as(from, to, count, 1, 1, false);
    else
        read_as(from, to, count, step, plane->column_shift, plane->is_deep);
}

INLINE float mix(const float weights[CHANNELS], float values[CHANNELS][RUN], ptrdiff_t x) {
    return weights[0] * values[0][x] + weights[1] * values[1][x] + weights[2] * values[2][x];
}

INLINE void map_run(float values[CHANNELS][RUN], uint8_t *restrict to, ptrdiff_t count, const ToneMap *restrict map) {
    int32_t places[CHANNELS][RUN];
    float srgb[CHANNELS][RUN], gains[RUN];
    for (int c = 0; c < CHANNELS; c++)
        for (ptrdiff_t x = 0; x < count; x++) {
            const int32_t bits = larger(bits_of(mix(map->to_signal[c], values, x) + map->to_signal[c][CHANNELS]), 0);
            const int32_t most = bits_of(SIGNALS - 1), clipped = bits < most ? bits : most;
            float signal;
            memcpy(&signal, &clipped, sizeof signal);
            places[c][x] = (int32_t)signal;
        }
    for (int c = 0; c < CHANNELS; c++)
        for (ptrdiff_t x = 0; x < count; x++) values[c][x] = map->light[places[c][x]];
    for (ptrdiff_t x = 0; x < count; x++) places[0][x] = bucket_of(bits_of(mix(map->to_luminance, values, x)));
    for (ptrdiff_t x = 0; x < count; x++) gains[x] = map->scene_gain[places[0][x]];
    for (int c = 0; c < CHANNELS; c++)
        for (ptrdiff_t x = 0; x < count; x++) srgb[c][x] = mix(map->to_srgb[c], values, x) * gains[x];
    for (ptrdiff_t x = 0; x < count; x++)
        places[0][x] = bucket_of(larger(larger(bits_of(srgb[0][x]), bits_of(srgb[1][x])), bits_of(srgb[2][x])));
    for (ptrdiff_t x = 0; x < count; x++) gains[x] = map->peak_gain[places[0][x]];
    for (int c = 0; c < CHANNELS; c++)
        for (ptrdiff_t x = 0; x < count; x++) places[c][x] = bucket_of(bits_of(srgb[c][x] * gains[x]));
    for (ptrdiff_t x = 0; x < count; x++)
        for (int c = 0; c < CHANNELS; c++) to[CHANNELS * x + c] = map->levels[places[c][x]];
}

INLINE void tone_map(const Plane planes[CHANNELS], Picture target, const ToneMap *map) {
    float values[CHANNELS][RUN];
    for (ptrdiff_t y = 0; y < target.height; y++)
        for (ptrdiff_t left = 0; left < target.width; left += RUN) {
            const ptrdiff_t count = smaller(RUN, target.width - left);
            for (int c = 0; c < CHANNELS; c++) read_run(&planes[c], y, left, count, values[c]);
            map_run(values, row_of(target, y) + CHANNELS * left, count, map);
        }
}

void tone_map_portable(const Plane planes[CHANNELS], Picture target, const ToneMap *map) {
    tone_map(planes, target, map);
}

#if HAVE_AVX2

AVX2 void tone_map_avx2(const Plane planes[CHANNELS], Picture target, const ToneMap *map) {
    tone_map(planes, target, map);
}

#endif
