"""The `health` command. It loads little, since a container runs it every few seconds."""

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from patchwire.internal import checks
from patchwire.internal.addresses import proxy_options


@click.command()
@click.argument("address", envvar="PATCHWIRE_HEALTH_LISTEN", default="127.0.0.1:50051")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=3.0, show_default=True, help="Seconds.")
def health(address: str, timeout: float) -> None:
    """Exit with 0 if the server at ADDRESS is serving, and else with 1.

    ADDRESS has no TLS. It defaults to PATCHWIRE_HEALTH_LISTEN, or to 127.0.0.1:50051.
    """
    host, _, port = checks.text("the address", address).rpartition(":")
    target = f"localhost:{port}" if host in ("0.0.0.0", "[::]") else address
    with grpc.insecure_channel(target, proxy_options(target)) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=timeout)
        except grpc.RpcError as error:
            raise click.ClickException(f"no server answers at {address} ({error.code().name})") from None
    click.echo(health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status))
    raise SystemExit(int(reply.status != reply.SERVING))
