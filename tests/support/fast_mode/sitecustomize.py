"""Keeps torch and the network from `pytest --fast`, and through PYTHONPATH from every Python that it starts.

Python raises no audit event for the sockets that gRPC's C core opens, so those go unseen.
"""

import ipaddress
import sys

WAY_OUT = "which make test-fast does without: mark the test with pytest.mark.slow"


def _is_local(host):
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost")
    return address.is_loopback or address.is_unspecified


def _refuse(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] == "torch":
        raise ModuleNotFoundError(f"this needs torch, {WAY_OUT}", name="torch")
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not _is_local(host):
        raise RuntimeError(f"{host} is on the network, {WAY_OUT}")


sys.addaudithook(_refuse)
