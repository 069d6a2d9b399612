"""What an address in gRPC's syntax says about the way to it."""

import ipaddress
import re


def proxy_options(address: str) -> list[tuple[str, int]]:
    """A channel's options. gRPC obeys https_proxy and its kin even for loopback, which to a proxy means itself."""
    hosts = re.sub(r"^(dns:(//[^/]*/)?|ipv[46]:)/?(?!\d+$)", "", address).split(",")
    is_local = address.startswith(("unix:", "unix-abstract:")) or all(map(_is_this_host, hosts))
    return [("grpc.enable_http_proxy", 0)] if is_local else []


def _is_this_host(host_and_port: str) -> bool:
    host = re.sub(r":\d+$", "", host_and_port).strip("[]").lower().removesuffix(".")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified
