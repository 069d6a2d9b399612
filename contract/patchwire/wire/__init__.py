"""The wire form of the contract, for programs that use the generated stub. It does not import gRPC."""

from patchwire.wire.messages import error_from_status, plan_from_message, video_spec_from_message, video_spec_to_message
from patchwire.wire.recipes import recipe_from_message, recipe_to_message
from patchwire.wire.replies import read_results

__all__ = [
    "error_from_status",
    "plan_from_message",
    "read_results",
    "recipe_from_message",
    "recipe_to_message",
    "video_spec_from_message",
    "video_spec_to_message",
]
