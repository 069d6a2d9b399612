/* Fixed-point resampling weights. They must equal Pillow's or torch's to the last bit, so every step
 * is in double precision and its order matters. */
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

static const double PI = 3.14159265358979323846;
static const double RADIUS[FILTER_COUNT] = {1.0, 2.0, 3.0};

enum { LEAST_BITS = 14 }; /* No share reaches 2. */

typedef struct {
    Filter filter;
    ptrdiff_t old_size;
    double step, radius, shrink;
} Axis;

static double sinc(double distance) {
    double angle = distance * PI;
    return distance == 0.0 ? 1.0 : sin(angle) / angle;
}

static double response(Filter filter, double distance) {
    double d = fabs(distance);
    switch (filter) {
    case FILTER_BILINEAR:
        return d < 1.0 ? 1.0 - d : 0.0;
    case FILTER_BICUBIC: /* Keys' cubic with a = -0.5. */
        if (d < 1.0) return (1.5 * d - 2.5) * d * d + 1.0;
        return d < 2.0 ? (((d - 5.0) * d + 8.0) * d - 4.0) * -0.5 : 0.0;
    default:
        return distance >= -3.0 && distance < 3.0 ? sinc(distance) * sinc(distance / 3.0) : 0.0;
    }
}

/* Fills `shares`, which add up to 1, for the source lines of one output. Gives those lines. */
static Taps find_shares(const Axis *axis, ptrdiff_t output, double *shares) {
    double center = ((double)output + 0.5) * axis->step;
    ptrdiff_t first = smaller((ptrdiff_t)fmax(center - axis->radius + 0.5, 0.0), axis->old_size);
    ptrdiff_t count = smaller((ptrdiff_t)(center + axis->radius + 0.5), axis->old_size) - first;
    double total = 0.0;
    for (ptrdiff_t tap = 0; tap < count; tap++) {
        shares[tap] = response(axis->filter, ((double)(first + tap) - center + 0.5) * axis->shrink);
        total += shares[tap];
    }
    for (ptrdiff_t tap = 0; tap < count && total != 0.0; tap++) shares[tap] /= total;
    return (Taps){.first = first, .count = count};
}

/* torch takes as many bits as let the axis's largest weight fit in 16, whatever a crop will keep. */
static int bits_that_fit(int bits, const double *shares, ptrdiff_t count) {
    for (ptrdiff_t tap = 0; tap < count && bits > LEAST_BITS; tap++)
        while (0.5 + shares[tap] * (1 << bits) >= 1 << 15) bits--;
    return bits;
}

static void quantize(Taps *taps, const double *shares, const Weights *weights) {
    for (ptrdiff_t tap = 0; tap < taps->count; tap++) {
        int32_t weight = (int32_t)(shares[tap] * (1 << weights->bits) + (shares[tap] < 0.0 ? -0.5 : 0.5));
        taps->weights[tap] = weight;
        taps->low[tap] = (int16_t)(weights->is_narrow ? weight : weight & ((1 << LOW_BITS) - 1));
        taps->high[tap] = (int16_t)(weights->is_narrow ? 0 : weight >> LOW_BITS);
    }
}

Weights *make_weights(Filter filter, bool is_narrow, int old_size, int new_size, int start, int length) {
    /* Pillow holds the source's extent as a float. */
    double step = (is_narrow ? (double)old_size : (double)(float)old_size) / new_size;
    double stretch = step > 1.0 ? step : 1.0;
    const Axis axis = {filter, old_size, step, RADIUS[filter] * stretch, 1.0 / stretch};

    /* The most taps that an output can have, between two zeros. */
    size_t room = 2 * (size_t)ceil(axis.radius) + 3, slots = room * (size_t)length;
    size_t head = sizeof(Weights) + (size_t)length * sizeof(Taps);
    Weights *result = calloc(1, head + slots * (sizeof(int32_t) + 2 * sizeof(int16_t)));
    double *shares = malloc(room * sizeof(double));
    if (!result || !shares) {
        free(result);
        free(shares);
        return NULL;
    }
    int32_t *weights = (int32_t *)((char *)result + head);
    int16_t *low = (int16_t *)(weights + slots), *high = low + slots;

    result->is_narrow = is_narrow;
    result->bits = MAX_WEIGHT_BITS;
    for (ptrdiff_t output = 0; is_narrow && output < new_size && result->bits > LEAST_BITS; output++)
        if (output < start || output >= start + length)
            result->bits = bits_that_fit(result->bits, shares, find_shares(&axis, output, shares).count);
    result->output_length = length;
    for (ptrdiff_t output = 0; output < length; output++) {
        Taps lines = find_shares(&axis, start + output, shares);
        int bits = is_narrow ? bits_that_fit(result->bits, shares, lines.count) : MAX_WEIGHT_BITS;
        if (bits < result->bits) { /* Nearly always among the first outputs, so starting again beats a pass ahead. */
            result->bits = bits, output = -1;
            continue;
        }
        if (output == 0) result->source_start = lines.first;
        result->source_length = lines.first + lines.count - result->source_start;
        size_t slot = (size_t)output * room + 1;
        result->taps[output] =
            (Taps){lines.first - result->source_start, lines.count, weights + slot, low + slot, high + slot};
        quantize(&result->taps[output], shares, result);
    }
    free(shares);
    return result;
}
