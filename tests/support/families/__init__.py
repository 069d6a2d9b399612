"""One row for each image processor: the settings to try it with. The tests of families run every row."""

from tests.support.families import fixed_size, patch_grids, slices, tiles

ROWS = fixed_size.ROWS | patch_grids.ROWS | tiles.ROWS | slices.ROWS
