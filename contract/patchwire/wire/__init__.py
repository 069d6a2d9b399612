"""The wire form of the contract, for programs that use the generated stub. It does not import gRPC."""

from patchwire.wire._errors import error_from_status
from patchwire.wire._plans import plan_from_message
from patchwire.wire._recipes import recipe_from_message, recipe_to_message
from patchwire.wire._replies import read_results
from patchwire.wire._videos import video_spec_from_message, video_spec_to_message

__all__ = [
    "error_from_status",
    "plan_from_message",
    "read_results",
    "recipe_from_message",
    "recipe_to_message",
    "video_spec_from_message",
    "video_spec_to_message",
]
