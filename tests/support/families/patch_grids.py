"""The families of patch grids."""

from tests.support.families.drawing import Between, Row

ROWS = {
    "Qwen2VLImageProcessor": Row(
        size=[{"shortest_edge": Between(1, 9000), "longest_edge": Between(9000, 90_000)}],
        patch_size=[4, 14, 16],
        merge_size=[1, 2, 3],
        temporal_patch_size=[1, 2, 3],
    ),
}
