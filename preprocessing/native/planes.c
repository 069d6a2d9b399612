/* Splits a picture into three planes of floats by a table. Writing four bytes for each one read is
 * the limit here, so it has no vector version. */
#include "kernels.h"

void to_planes(Picture source, float *const planes[CHANNELS], const float table[256]) {
    for (ptrdiff_t y = 0; y < source.height; y++) {
        const uint8_t *restrict row = row_of(source, y);
        float *restrict red = planes[0] + y * source.width;
        float *restrict green = planes[1] + y * source.width;
        float *restrict blue = planes[2] + y * source.width;
        for (ptrdiff_t x = 0; x < source.width; x++, row += CHANNELS) {
            red[x] = table[row[0]];
            green[x] = table[row[1]];
            blue[x] = table[row[2]];
        }
    }
}
