/* Cuts a picture into tiles, and each tile into three planes, converting its bytes by a table. Writing
 * up to eight bytes for each one read is the limit here, so it has no vector version. */
#include <string.h>

#include "kernels.h"

/* It is inlined for each size of value, so that the copies become single moves. */
__attribute__((always_inline)) static inline void fill(Picture source, ptrdiff_t top, ptrdiff_t left, uint8_t *tile,
                                                       const Tiles *tiles, const uint8_t *restrict table,
                                                       size_t size) {
    const ptrdiff_t height = tiles->height, width = tiles->width, plane_stride = tiles->channel_stride;
    /* Small tiles lie one after another, and their rows are too short for the processor to read ahead. */
    const uint8_t *next = tile + tiles->strides[3];
    const ptrdiff_t share = tiles->counts[3] > 1 ? tiles->strides[3] / height : 0;
    uint8_t *restrict value = tile;
    for (ptrdiff_t y = 0; y < height; y++) {
        const uint8_t *restrict pixel = row_of(source, top + y) + left * CHANNELS;
        __builtin_prefetch(pixel + 2 * CACHE_LINE);
        for (ptrdiff_t i = 0; i < share; i += CACHE_LINE) __builtin_prefetch(next + y * share + i, 1);
        for (ptrdiff_t x = 0; x < width; x++, pixel += CHANNELS, value += size)
            for (size_t c = 0; c < CHANNELS; c++)
                memcpy(value + (ptrdiff_t)c * plane_stride, table + (c * 256 + pixel[c]) * size, size);
    }
    for (int c = 0; c < CHANNELS; c++)
        for (ptrdiff_t copy = 1; copy < tiles->copies; copy++)
            memcpy(tile + c * plane_stride + copy * tiles->copy_stride, tile + c * plane_stride,
                   (size_t)(height * width) * size);
}

void to_planes(Picture source, const Tiles *tiles, const uint8_t *table) {
    const ptrdiff_t *counts = tiles->counts, *strides = tiles->strides;
    for (ptrdiff_t row = 0; row < counts[0]; row++)
        for (ptrdiff_t column = 0; column < counts[1]; column++)
            for (ptrdiff_t down = 0; down < counts[2]; down++)
                for (ptrdiff_t across = 0; across < counts[3]; across++) {
                    uint8_t *tile = tiles->values + row * strides[0] + column * strides[1] + down * strides[2] +
                                    across * strides[3];
                    ptrdiff_t top = (row * counts[2] + down) * tiles->height;
                    ptrdiff_t left = (column * counts[3] + across) * tiles->width;
                    if (tiles->value_bytes == 4)
                        fill(source, top, left, tile, tiles, table, 4);
                    else if (tiles->value_bytes == 2)
                        fill(source, top, left, tile, tiles, table, 2);
                    else
                        fill(source, top, left, tile, tiles, table, 1);
                }
}
