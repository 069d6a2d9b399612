"""Makes a blocking method of an RPC's one definition."""

import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_args

from patchwire.client.transport import (
    Call,
)
from patchwire.results import Result

Results = Generator[Result, None, None]

_Client = TypeVar("_Client")
_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


@dataclass(slots=True)
class Prepared(Generic[_Value]):
    """What an RPC's definition returns. It is made on the caller's thread, so all that blocks belongs in `run`."""

    call: Call
    run: Callable[[Call], _Value]


def present_as(method: Any, definition: Any, returns: object = None) -> None:
    """Gives a method its definition's name, docstring and signature, apart from the type that it `returns`."""
    update_wrapper(method, definition)
    returns = returns or get_args(definition.__annotations__["return"])[0]
    method.__annotations__ = definition.__annotations__ | {"return": returns}
    method.__signature__ = inspect.signature(definition).replace(return_annotation=returns)


def rpc(
    definition: Callable[Concatenate[_Client, _Arguments], Prepared[_Value]],
) -> Callable[Concatenate[_Client, _Arguments], _Value]:
    def method(self: _Client, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        prepared = definition(self, *args, **kwargs)
        return prepared.run(prepared.call)

    present_as(method, definition)
    return method


def streaming_rpc(
    definition: Callable[Concatenate[_Client, _Arguments], Prepared[Results]],
) -> Callable[Concatenate[_Client, _Arguments], Results]:
    def method(self: _Client, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Results:
        prepared = definition(self, *args, **kwargs)
        yield from prepared.run(prepared.call)

    present_as(method, definition)
    return method
