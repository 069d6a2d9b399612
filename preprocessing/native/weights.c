/* Fixed-point resampling weights. They must equal Pillow's to the last bit, so every step is in
 * double precision and its order matters. */
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

static const double PI = 3.14159265358979323846;
static const double RADIUS[FILTER_COUNT] = {1.0, 2.0, 3.0};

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

static void quantize(Taps *taps, const double *responses, double total) {
    for (ptrdiff_t tap = 0; tap < taps->count; tap++) {
        double share = total == 0.0 ? responses[tap] : responses[tap] / total;
        int32_t weight = (int32_t)(share * (1 << WEIGHT_BITS) + (share < 0.0 ? -0.5 : 0.5));
        taps->weights[tap] = weight;
        taps->low[tap] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
        taps->high[tap] = (int16_t)(weight >> LOW_BITS);
    }
}

Weights *make_weights(Filter filter, int old_size, int new_size, int start, int length) {
    /* Pillow holds the source's extent as a float. */
    double step = (double)(float)old_size / new_size;
    double stretch = step > 1.0 ? step : 1.0;
    double radius = RADIUS[filter] * stretch, shrink = 1.0 / stretch;

    size_t room = 2 * (size_t)ceil(radius) + 2, slots = room * (size_t)length;
    size_t head = sizeof(Weights) + (size_t)length * sizeof(Taps);
    Weights *result = calloc(1, head + slots * (sizeof(int32_t) + 2 * sizeof(int16_t)));
    double *responses = malloc(room * sizeof(double));
    if (!result || !responses) {
        free(result);
        free(responses);
        return NULL;
    }
    int32_t *weights = (int32_t *)((char *)result + head);
    int16_t *low = (int16_t *)(weights + slots), *high = low + slots;

    result->output_length = length;
    for (ptrdiff_t output = 0; output < length; output++) {
        double center = ((double)(start + output) + 0.5) * step;
        ptrdiff_t first = smaller((ptrdiff_t)fmax(center - radius + 0.5, 0.0), old_size);
        ptrdiff_t stop = smaller((ptrdiff_t)(center + radius + 0.5), old_size);
        double total = 0.0;
        for (ptrdiff_t line = first; line < stop; line++) {
            responses[line - first] = response(filter, ((double)line - center + 0.5) * shrink);
            total += responses[line - first];
        }

        if (output == 0) result->source_start = first;
        result->source_length = stop - result->source_start;
        size_t slot = (size_t)output * room;
        result->taps[output] =
            (Taps){first - result->source_start, stop - first, weights + slot, low + slot, high + slot};
        quantize(&result->taps[output], responses, total);
    }
    free(responses);
    return result;
}
