"""The families of pieces of several sizes, and of patch budgets."""

from tests.support.families.drawing import Between, Row

# Each of these processors accepts them, and none does anything with them.
UNUSED = {"do_center_crop": [False, True], "crop_size": [20], "do_pad": [False, True]}

ROWS = {
    "Gemma4ImageProcessor": Row(
        patch_size=[1, 2, 7, 16], max_soft_tokens=[70, 70, 140, 280], pooling_kernel_size=[1, 2, 3], **UNUSED
    ),
    "MiniCPMV4_6ImageProcessor": Row(
        max_slice_nums=[Between(1, 12)],
        scale_resolution=[Between(8, 160)],
        patch_size=[3, 7, 14],
        slice_mode=[True, True, True, False],
        downsample_mode=["16x", "4x"],
        use_image_id=[True, False],
        **UNUSED,
    ),
    "Siglip2ImageProcessor": Row(patch_size=[1, 2, 7, 16], max_num_patches=[Between(1, 300)], **UNUSED),
}
