"""Half of a surrogate pair, which Python makes of a byte that is not UTF-8, gives a clear error wherever it is put."""

import asyncio

import numpy as np
import pytest

from patchwire import preprocessing, recipes
from patchwire.client import AsyncClient, Client, Tls
from patchwire.errors import InvalidArgument, PatchwireError
from tests.support.vectors import picture

PIXELS, VIDEO = picture(8, 8), np.zeros((1, 3, 1, 2, 2), np.float32)
CALLS = {
    "process": (PIXELS, "frames"),
    "process_many": ([PIXELS], "frames"),
    "process_prompt": ([PIXELS], "inkling"),
    "stream": (PIXELS, "frames"),
    "plan": (PIXELS, "frames"),
    "sample": (PIXELS, PIXELS),
    "reduce": (VIDEO,),
    "reduce_stream": (VIDEO,),
    "info": (),
}
USES = {
    "address": lambda text, client: Client(f"unix:/nonexistent/{text}", retries=0).info(),
    "transport": lambda text, client: Client(client.address, text),
    "token": lambda text, client: Client(client.address, token=text),
    "ca": lambda text, client: Client(client.address, tls=Tls(ca=text)).info(),
    "server_name": lambda text, client: Client(client.address, tls=Tls(server_name=text), retries=0).info(),
    "path": lambda text, client: client.process(text, "frames"),
    "data URI": lambda text, client: client.process(f"data:image/png;base64,{text}", "frames"),
    "plain data URI": lambda text, client: client.process(f"data:image/png,{text}", "frames"),
    "preset": lambda text, client: client.process(PIXELS, text),
    "recipe file": lambda text, client: client.process(PIXELS, f"{text}.json"),
    "model": lambda text, client: recipes.from_pretrained(text),
    "processor": lambda text, client: recipes.from_dict({"preset": "model", "processor": {"type": text}}),
    "value_range": lambda text, client: client.reduce(VIDEO, text),
    "resampler": lambda text, client: client.sample(PIXELS, PIXELS, resampler=text),
    "in process": lambda text, client: preprocessing.process(text, "frames"),
}


@pytest.mark.parametrize("method", CALLS)
def test_a_request_id_that_utf8_cannot_carry_is_refused(client, method):
    async def finish(call):
        return [each async for each in call] if hasattr(call, "__aiter__") else await call

    with pytest.raises(InvalidArgument, match=r"request_id .* character 1 is half of a surrogate pair"):
        list(getattr(client, method)(*CALLS[method], request_id="a\udcff"))
    with pytest.raises(InvalidArgument, match=r"request_id .* character 1 is half of a surrogate pair"):
        asyncio.run(finish(getattr(AsyncClient(client.address), method)(*CALLS[method], request_id="a\udcff")))


@pytest.mark.parametrize("text", [f"a{chr(code)}b" for code in (0xDCFF, 0xD800, 0)], ids=ascii)
@pytest.mark.parametrize("use", USES)
def test_any_other_string_fails_with_an_error_of_patchwires(client, use, text):
    with pytest.raises(PatchwireError):
        USES[use](text, client)
