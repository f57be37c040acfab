"""Who may ask: the checks of the Host header and of the API key."""

import hmac
import ipaddress
import re
from argparse import Namespace

from starlette.datastructures import Headers

from graphkiln._serve.errors import Refusal
from graphkiln._serve.settings import digest_of

HEALTH = re.compile(r"/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def bare_host(header: str) -> str:
    """Without its port, or the brackets of an IPv6 address."""
    return re.sub(r":\d*$", "", header.lower()).removeprefix("[").removesuffix("]")


def check_access(settings: Namespace, path: str, headers: Headers) -> None:
    # Through DNS rebinding, a web page can reach the loopback under a name of its own.
    if settings.is_on_loopback:
        host = bare_host(headers.get("host", "localhost"))
        if not is_loopback(host) and host not in map(
            bare_host, [settings.host, *settings.allow_host]
        ):
            raise Refusal(403, f"the host '{host:.100}' is not allowed; --allow-host names others")
    if settings.key_digest and not HEALTH.fullmatch(path):
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(digest_of(key.encode("latin-1")), settings.key_digest)
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(
                401,
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
