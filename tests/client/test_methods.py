"""Each RPC is defined once, and looks to a user as if it were written out in both clients."""

import inspect
import pickle
import typing
from collections.abc import AsyncGenerator, Generator

import psutil
import pytest

from patchwire.client import AsyncClient, Client
from patchwire.results import BatchResult, Plan, Result, ServerInfo
from tests.support.calls import PIXELS

UNARY = {
    "process": Result,
    "process_batch": BatchResult,
    "plan": Plan,
    "sample": Result,
    "reduce": Result,
    "info": ServerInfo,
}
STREAMING = ["stream", "process_windows", "reduce_stream"]


def public_names(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_the_async_client_has_every_method_of_the_blocking_one():
    assert public_names(AsyncClient) == public_names(Client)


@pytest.mark.parametrize(("name", "returned"), UNARY.items())
def test_a_unary_rpc_is_a_function_and_a_coroutine_of_its_result(name, returned):
    blocking, awaited = getattr(Client, name), getattr(AsyncClient, name)
    assert not inspect.iscoroutinefunction(blocking)
    assert inspect.iscoroutinefunction(awaited)
    assert inspect.signature(blocking).return_annotation is returned
    assert inspect.signature(awaited) == inspect.signature(blocking)


@pytest.mark.parametrize("name", STREAMING)
def test_a_streaming_rpc_is_a_generator_and_an_async_generator(name):
    blocking, awaited = getattr(Client, name), getattr(AsyncClient, name)
    assert inspect.isgeneratorfunction(blocking)
    assert inspect.isasyncgenfunction(awaited)
    assert inspect.signature(blocking).return_annotation == Generator[Result, None, None]
    assert inspect.signature(awaited).return_annotation == AsyncGenerator[Result, None]
    assert inspect.signature(awaited).parameters == inspect.signature(blocking).parameters


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_method_has_its_own_name_docstring_and_hints(kind):
    assert kind.info.__qualname__ == f"{kind.__name__}.info"
    assert kind.process.__doc__.startswith("Turns an image, a video or a sound into")
    assert typing.get_type_hints(kind.info) == {"timeout": float | None, "request_id": str | None, "return": ServerInfo}
    assert pickle.loads(pickle.dumps(kind.process)) is kind.process


def test_a_bound_method_pickles_for_a_pool_of_processes(client):
    assert pickle.loads(pickle.dumps(client.process))(PIXELS, "frames") == client.process(PIXELS, "frames")


@pytest.mark.slow
def test_only_a_private_server_has_a_pid(client):
    assert client.server_pid is None
    with Client(workers=1) as private:
        assert private.address in psutil.Process(private.server_pid).cmdline()
