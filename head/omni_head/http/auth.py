"""Checks API keys, client secrets and admin keys. Without an admin key, /admin is limited to this machine."""

import asyncio
import hmac
import socket
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from omni_head.http import client_secrets
from omni_head.tenants.file import digest_of, label_of
from omni_head.tenants.registry import Tenants
from omni_head.tenants.tenant import DEFAULT, Tenant
from omni_pipeline.errors import OmniError, PipelineError
from omni_runtime.security.credentials import is_loopback_address
from omni_runtime.security.tls import Tls

_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")
_API_PATHS = ("/v1", "/tokenize", "/detokenize")
_CALL_PATHS = ("/v1/realtime", "/v1/realtime/calls", "/v1/audio/speech/stream")
"""Their handlers use `check_call`."""
_KEY_PROTOCOL = "openai-insecure-api-key."


class Unauthorized(OmniError):
    code = "invalid_api_key"


class Forbidden(OmniError):
    code = "forbidden"


class Auth(msgspec.Struct, frozen=True):
    """There may be several keys of each kind, so that one can be replaced without an outage."""

    api_keys: tuple[str, ...] = ()
    admin_keys: tuple[str, ...] = ()
    tls: Tls = Tls()
    tenants_file: str | None = None

    def __post_init__(self) -> None:
        for flag, keys in (("--api-key", self.api_keys), ("--admin-key", self.admin_keys)):
            if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
                raise PipelineError(f"{flag}: a key is printable ASCII with no spaces, and is not empty")
        if set(self.api_keys) & set(self.admin_keys):
            raise PipelineError(
                "--admin-key must differ from --api-key, or every caller could stop the fleet"
            )

    def __repr__(self) -> str:
        return f"<auth with {len(self.api_keys)} API and {len(self.admin_keys)} admin keys>"

    @property
    def needs_key(self) -> bool:
        return bool(self.api_keys or self.tenants_file)

    def check(self, http: web.BaseRequest, tenants: Tenants | None = None) -> Tenant:
        """Raises Unauthorized or Forbidden. Call it before any of the body is read."""
        if not http.path.startswith("/admin"):
            if (
                (self.api_keys or self.tenants_file)
                and http.path.startswith(_API_PATHS)
                and http.path not in _CALL_PATHS
            ):
                return self._owner_of(_bearer(http), tenants, "API key")
        elif self.admin_keys:
            _check_key(_bearer(http), self.admin_keys, "admin key")
        elif not _is_from_this_machine(http):
            raise Forbidden("without --admin-key, /admin answers only on loopback, and not through a proxy")
        return DEFAULT

    async def check_call(self, http: web.BaseRequest, tenants: Tenants) -> tuple[Tenant, dict[str, Any]]:
        """The check for the routes that open a call. Also returns the session that a client secret holds."""
        self.check_origin(http)
        given = _bearer(http) or _key_in_subprotocol(http)
        if given.startswith(client_secrets.PREFIX):
            for tenant, keys in self._sealers_of(given, tenants):
                if grant := await asyncio.to_thread(client_secrets.unseal, given, keys):
                    if grant.has_expired:
                        raise Unauthorized("the client secret has expired")
                    return tenant, grant.session
        return self._owner_of(given, tenants, "API key or client secret") if self.needs_key else DEFAULT, {}

    def check_secret_request(self, http: web.BaseRequest) -> tuple[str, str]:
        """Returns what seals a client secret for the caller, and its label. `check` has accepted the key."""
        self.check_origin(http)
        key = _bearer(http) if self.needs_key else ""
        if not self.tenants_file or key in self.api_keys:
            return key, ""
        return (digest := digest_of(key)), label_of(digest)

    def _sealers_of(self, secret: str, tenants: Tenants) -> list[tuple[Tenant, tuple[str, ...]]]:
        """The tenants whose secret this may be, each with what would have sealed it."""
        if (roster := tenants.roster) is None:
            return [(DEFAULT, self.api_keys or ("",))]
        if label := client_secrets.label_in(secret):
            return [(roster.tenants[roster.owners[each]], (each,)) for each in roster.labels.get(label, ())]
        return [(roster.tenants[DEFAULT.name], self.api_keys)] if self.api_keys else []

    def _owner_of(self, key: str, tenants: Tenants | None, name: str) -> Tenant:
        if self.tenants_file and tenants and key and (tenant := tenants.owner_of(key)):
            return tenant
        _check_key(key, self.api_keys, name)
        return DEFAULT

    def check_origin(self, http: web.BaseRequest, doing: str = "open a call") -> None:
        """Any page may open a WebSocket or post a form to any host. With no key, only this stops it."""
        if "Origin" in http.headers and not (self.needs_key or _is_from_our_page(http)):
            raise Forbidden(f"without --api-key, a page of another origin may not {doing}")


def _bearer(http: web.BaseRequest) -> str:
    scheme, _, shown = http.headers.get("Authorization", "").partition(" ")
    return shown.strip() if scheme.lower() == "bearer" else ""


def _key_in_subprotocol(http: web.BaseRequest) -> str:
    """A browser's WebSocket cannot set headers."""
    offered = (
        each.strip() for line in http.headers.getall("Sec-WebSocket-Protocol", ()) for each in line.split(",")
    )
    return next((each.removeprefix(_KEY_PROTOCOL) for each in offered if each.startswith(_KEY_PROTOCOL)), "")


def _check_key(shown: str, keys: tuple[str, ...], name: str) -> None:
    if not shown:
        raise Unauthorized(f'the {name} is missing; send it as "Authorization: Bearer KEY"')
    given = shown.encode(errors="replace")
    if not sum(hmac.compare_digest(given, key.encode()) for key in keys):
        raise Unauthorized(f"the {name} is wrong")


def _is_from_our_page(http: web.BaseRequest) -> bool:
    """On loopback the head knows its own names. Elsewhere it can only compare the Origin with the Host."""
    if _is_directly_on_loopback(http):
        return _is_from_this_machine(http)
    hosts = (http.headers.get("Host"), http.headers.get("X-Forwarded-Host"))
    return http.headers["Origin"].partition("://")[2] in hosts


def _is_directly_on_loopback(http: web.BaseRequest) -> bool:
    return is_loopback_address(http.remote or "") and not any(name in http.headers for name in _PROXY_HEADERS)


def _is_from_this_machine(http: web.BaseRequest) -> bool:
    """Whether the request comes directly from a local user.

    A loopback address is not enough: a local proxy has one too, and so does a browser that runs another
    site's script.
    """
    headers = http.headers
    if not _is_directly_on_loopback(http):
        return False
    host = headers.get("Host", "localhost")
    try:
        name, origin = urlsplit(f"//{host}").hostname or "", urlsplit(headers.get("Origin", f"//{host}"))
    except ValueError:
        return False
    # DNS rebinding: a site can resolve its own name to 127.0.0.1, and its Origin then matches the Host.
    is_ours = is_loopback_address(name) or name in (
        "localhost",
        "0.0.0.0",
        "::",
        socket.gethostname().lower(),
    )
    return is_ours and origin.netloc == host
