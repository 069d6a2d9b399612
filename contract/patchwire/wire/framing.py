"""Messages that hold only a chunk, written and read without protobuf's two copies of it."""

CHUNK_BYTES = 1 << 20

_CHUNK_TAG = 0x12  # Field 2, length-delimited, in every message that has a chunk.


def encode_chunk(data: bytes | memoryview) -> bytes:
    prefix, length = bytearray([_CHUNK_TAG]), len(data)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return b"".join((prefix, data))


def decode_chunk(message: bytes) -> memoryview | None:
    """The chunk, or None if the message holds anything else and needs a real parse."""
    if not message or message[0] != _CHUNK_TAG:
        return None
    length = 0
    for place, byte in enumerate(message[1:6]):
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            chunk = memoryview(message)[place + 2 :]
            return chunk if len(chunk) == length else None
    return None
