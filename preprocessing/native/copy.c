/* Copies a turned or mirrored view into rows. Memory is the limit here, so it has no vector version. */
#include <string.h>

#include "kernels.h"

/* A turned view walks down the columns of its memory: a tile keeps those rows in the cache. */
enum { TILE = 64 };

/* One move of four bytes is faster than two that make three. The fourth is a neighbour's, so the ends go without. */
static void copy_run(const uint8_t *from, ptrdiff_t stride, uint8_t *to, ptrdiff_t length) {
    memcpy(to, from, CHANNELS);
    ptrdiff_t x = 1;
    if (stride)
#pragma GCC unroll 4
        for (; x < length - 1; x++) memcpy(to + x * CHANNELS, from + x * stride, CHANNELS + 1);
    for (; x < length; x++) memcpy(to + x * CHANNELS, from + x * stride, CHANNELS);
}

void copy_picture(Picture source, Picture target) {
    const ptrdiff_t stride = source.pixel_stride, tile = stride == -CHANNELS ? source.width : TILE;
    for (ptrdiff_t top = 0; top < source.height; top += TILE)
        for (ptrdiff_t left = 0; left < source.width; left += tile)
            for (ptrdiff_t y = top; y < smaller(top + TILE, source.height); y++)
                copy_run(row_of(source, y) + left * stride, stride, row_of(target, y) + left * CHANNELS,
                         smaller(tile, source.width - left));
}
