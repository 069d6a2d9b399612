"""The families of equal tiles."""

from tests.support.families.drawing import Between, Row

SIDE = Between(8, 90)
EXACT = {"height": SIDE, "width": SIDE}
MOSTLY = [True, True, True, False]
# These processors take them, and neither crop nor pad.
UNHEEDED = {"do_center_crop": [True, False], "crop_size": [SIDE], "do_pad": [True, False]}

_STRETCHED = Row(
    size=[SIDE, SIDE, SIDE, EXACT, EXACT, EXACT, {"shortest_edge": SIDE}],
    crop_to_patches=MOSTLY,
    min_patches=[1, 1, Between(1, 6)],
    max_patches=[1, 12, Between(1, 30)],
    **UNHEEDED,
)
_IDEFICS = Row(
    size=[{"longest_edge": Between(1, 300)}] * 3 + [{"height": Between(8, 200), "width": Between(8, 200)}],
    max_image_size=[{"longest_edge": Between(16, 120)}],
    do_image_splitting=MOSTLY,
    **UNHEEDED | {"do_pad": MOSTLY},
)

ROWS = {
    "Cohere2VisionImageProcessor": _STRETCHED,
    "GotOcr2ImageProcessor": _STRETCHED,
    "Idefics3ImageProcessor": _IDEFICS,
    "SmolVLMImageProcessor": _IDEFICS,
}
