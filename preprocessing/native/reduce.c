/* Rounds float video, one plane a channel, to interleaved bytes. */
#include <string.h>

#include "kernels.h"

enum { RUN = 1024 }; /* Values converted at a time, so that what waits to be interleaved stays in the cache. */

/* Both take adjacent values. The first gives the number of NaNs. */
typedef ptrdiff_t Round(uint8_t *target, const uint8_t *values, ptrdiff_t count, FloatType type, Range range);
typedef void Interleave(uint8_t *target, uint8_t planes[CHANNELS][RUN], ptrdiff_t count);

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float widen_float16(uint32_t bits) {
    uint32_t sign = (bits & 0x8000) << 16, magnitude = bits & 0x7FFF;
    /* No subnormal float32 is made on the way, since a caller may have set the processor to flush those. */
    float tiny = (float)(int32_t)magnitude * from_bits(sign | 0x33800000); /* Times 2 to the -24. */
    float usual = from_bits(sign | ((magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000 : 0x38000000)));
    return magnitude < 0x400 ? tiny : usual;
}

static inline float widen(const uint8_t *values, ptrdiff_t i, FloatType type) {
    uint16_t half;
    uint32_t full;
    if (type == TYPE_FLOAT32) return from_bits(*(uint32_t *)memcpy(&full, values + 4 * i, 4));
    memcpy(&half, values + 2 * i, 2);
    return type == TYPE_BFLOAT16 ? from_bits((uint32_t)half << 16) : widen_float16(half);
}

static ptrdiff_t round_portable(uint8_t *restrict target, const uint8_t *restrict values, ptrdiff_t count,
                                FloatType type, Range range) {
    int nans = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        float value = widen(values, i, type) * range.scale + range.offset;
        nans += value != value;
        value *= 255.0f;
        value = value > 0.0f ? value : 0.0f; /* NaN fails the comparison too. */
        value = value < 255.0f ? value : 255.0f;
        value += 0x1p23f; /* From here on floats are whole numbers, so the sum is rounded, half to even. */
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        target[i] = (uint8_t)bits;
    }
    return nans;
}

static void interleave_portable(uint8_t *restrict target, uint8_t planes[CHANNELS][RUN], ptrdiff_t count) {
    for (ptrdiff_t x = 0; x < count; x++)
        for (int c = 0; c < CHANNELS; c++) target[x * CHANNELS + c] = planes[c][x];
}

#if HAVE_AVX2

AVX2 static inline __m256 widen_avx2(const uint8_t *values, ptrdiff_t i, FloatType type) {
    if (type == TYPE_FLOAT32) return _mm256_castsi256_ps(_mm256_loadu_si256((const __m256i *)(values + 4 * i)));
    __m128i halves = _mm_loadu_si128((const __m128i *)(values + 2 * i));
    if (type == TYPE_FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 static ptrdiff_t round_avx2(uint8_t *restrict target, const uint8_t *restrict values, ptrdiff_t count,
                                 FloatType type, Range range) {
    const __m256 scale = _mm256_set1_ps(range.scale), offset = _mm256_set1_ps(range.offset);
    const __m256 top = _mm256_set1_ps(255.0f);
    __m256i nans = _mm256_setzero_si256();
    ptrdiff_t i = 0;
    for (; i + 32 <= count; i += 32) {
        __m256i whole[4];
        for (int part = 0; part < 4; part++) {
            __m256 value = _mm256_add_ps(_mm256_mul_ps(widen_avx2(values, i + 8 * part, type), scale), offset);
            nans = _mm256_sub_epi32(nans, _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q)));
            /* NaN passes through this minimum and becomes the lowest integer, which the packing takes to 0. */
            whole[part] = _mm256_cvtps_epi32(_mm256_min_ps(top, _mm256_mul_ps(value, top)));
        }
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                            _mm256_packs_epi32(whole[2], whole[3]));
        _mm256_storeu_si256((__m256i *)(target + i),
                            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    int32_t lanes[8];
    _mm256_storeu_si256((__m256i *)lanes, nans);
    ptrdiff_t total = round_portable(target + i, values + i * size_of(type), count - i, type, range);
    for (int lane = 0; lane < 8; lane++) total += lanes[lane];
    return total;
}

/* The compiler turns the plain loop into byte shuffles once it may use them. */
AVX2 __attribute__((flatten)) static void interleave_avx2(uint8_t *restrict target, uint8_t planes[CHANNELS][RUN],
                                                          ptrdiff_t count) {
    interleave_portable(target, planes, count);
}

#endif

/* The values themselves if they are adjacent, or else a copy of them in `room`. */
static const uint8_t *adjacent(const uint8_t *values, ptrdiff_t stride, ptrdiff_t count, FloatType type,
                               uint8_t *room) {
    if (stride == size_of(type)) return values;
    for (ptrdiff_t i = 0; i < count; i++) {
        if (type == TYPE_FLOAT32)
            memcpy(room + 4 * i, values + i * stride, 4);
        else
            memcpy(room + 2 * i, values + i * stride, 2);
    }
    return room;
}

static ptrdiff_t reduce_run(uint8_t *target, const uint8_t *values, ptrdiff_t count, const FloatVideo *video,
                            Range range, Round to_bytes, Interleave interleave) {
    uint8_t gathered[RUN * sizeof(float)], planes[CHANNELS][RUN];
    const ptrdiff_t channels = video->channels;
    ptrdiff_t nans = 0;
    for (ptrdiff_t c = 0; c < channels; c++, values += video->channel_stride) {
        uint8_t *plane = channels == 1 ? target : planes[c % CHANNELS];
        nans += to_bytes(plane, adjacent(values, video->strides[3], count, video->type, gathered), count,
                         video->type, range);
        if (channels != 1 && channels != CHANNELS)
            for (ptrdiff_t x = 0; x < count; x++) target[x * channels + c] = plane[x];
    }
    if (channels == CHANNELS) interleave(target, planes, count);
    return nans;
}

static ptrdiff_t reduce_by(const FloatVideo *video, uint8_t *target, Range range, Round to_bytes,
                           Interleave interleave) {
    const ptrdiff_t *lengths = video->lengths, *strides = video->strides;
    ptrdiff_t nans = 0;
    for (ptrdiff_t line = 0; line < lengths[0] * lengths[1] * lengths[2]; line++) {
        const uint8_t *values = video->values + line / lengths[2] / lengths[1] * strides[0] +
                                line / lengths[2] % lengths[1] * strides[1] + line % lengths[2] * strides[2];
        for (ptrdiff_t x = 0; x < lengths[3]; x += RUN) {
            ptrdiff_t count = smaller(RUN, lengths[3] - x);
            nans += reduce_run(target, values + x * strides[3], count, video, range, to_bytes, interleave);
            target += count * video->channels;
        }
    }
    return nans;
}

ptrdiff_t reduce_portable(const FloatVideo *video, uint8_t *target, Range range) {
    return reduce_by(video, target, range, round_portable, interleave_portable);
}

#if HAVE_AVX2
ptrdiff_t reduce_avx2(const FloatVideo *video, uint8_t *target, Range range) {
    return reduce_by(video, target, range, round_avx2, interleave_avx2);
}
#endif
