"""Small conversions that several messages need."""

from typing import Any

from google.protobuf.message import Message

from patchwire.recipes import Size
from patchwire.v1 import recipe_pb2


def present(message: Message) -> dict[str, Any]:
    """The fields that were sent, so that the others take the defaults of the class they build."""
    return {field.name: value for field, value in message.ListFields()}


def size_to_message(size: Size) -> recipe_pb2.Size:
    return recipe_pb2.Size(height=size.height, width=size.width)


def size_from_message(message: recipe_pb2.Size) -> Size:
    return Size(message.height, message.width)
