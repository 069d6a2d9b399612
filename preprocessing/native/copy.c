/* Copies a turned or mirrored view into rows. Memory is the limit here, so it has no vector version. */
#include <string.h>

#include "kernels.h"

/* A turned view walks down the columns of its memory: a tile keeps those rows in the cache. */
enum { TILE = 64 };

void copy_picture(Picture source, Picture target) {
    for (ptrdiff_t top = 0; top < source.height; top += TILE)
        for (ptrdiff_t left = 0; left < source.width; left += TILE)
            for (ptrdiff_t y = top; y < smaller(top + TILE, source.height); y++) {
                const uint8_t *from = row_of(source, y);
                uint8_t *to = row_of(target, y);
                for (ptrdiff_t x = left; x < smaller(left + TILE, source.width); x++)
                    memcpy(to + x * CHANNELS, from + x * source.pixel_stride, CHANNELS);
            }
}
