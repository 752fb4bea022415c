"""Where a webhook may point. A customer chooses its URL, and must not reach the operator's own network through it."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx2

from gapless.access.keys.key_settings import BadSettingError

MAX_URL = 2000

_HOST = re.compile(rb"[A-Za-z0-9_.:-]+")  # a name, once it is in ASCII, or an address
_GLOBAL_IPV6 = ip_network("2000::/3")
# The last 32 bits of these are an IPv4 address, which is where the call ends up: mapped, and NAT64.
_CARRY_IPV4 = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))
# Some versions of Python call these global: protocol assignments, 6to4, and the address of Azure's own services.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2002::/16", "168.63.129.16/32")))


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if any(address in network for network in _CARRY_IPV4):
            address = IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_IPV6:
            return False
    return address.is_global and not address.is_multicast and not any(address in network for network in _NOT_PUBLIC)


def checked_url(text: object, *, allow_private: bool) -> httpx2.URL:
    """Refuse what can be seen in the URL itself. A name is resolved only for a call, since its answer can change."""
    url = _parse(text)
    if url is None:
        raise BadSettingError("url", f"Must be a URL like https://example.com/hook, of up to {MAX_URL} characters.")
    if url.userinfo:
        raise BadSettingError("url", "Must have no user name or password. Check each call's signature instead.")
    if not allow_private:
        host = url.raw_host.decode()
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
        if url.scheme != "https" or is_local or not all(map(is_public, literal_addresses(host))):
            raise BadSettingError("url", "Must be https, to a public address, unless [webhooks] sets allow_private.")
    return url


def _parse(text: object) -> httpx2.URL | None:
    if not isinstance(text, str) or len(text) > MAX_URL or " " in text:
        return None
    try:
        url = httpx2.URL(text)
        url.raw_host.decode().encode("idna")  # as the resolver will; it fails for an empty or overlong label
    except (httpx2.InvalidURL, ValueError):
        return None
    has_port = url.port is None or 0 < url.port < 2**16
    return url if url.scheme in ("http", "https") and _HOST.fullmatch(url.raw_host) and has_port else None


def literal_addresses(host: str) -> list[str]:
    """What a host stands for if it is an address, in any spelling that the system takes, such as 0x7f.1."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        return []
    return [str(address[0]) for *_, address in found]
