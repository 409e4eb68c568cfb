"""Authentication and encryption between a coordinator and its clients.

With a cluster secret, a connection uses the operator's TLS certificates if there are any, and otherwise
mutual TLS under a certificate authority derived from the secret. Either way, each call carries a token that
is derived from the secret.
"""

import hmac
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import grpc

from omni_coordinator.channel import channel_credentials, open_channel
from omni_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from omni_runtime.security.credentials import NO_CREDENTIALS, Credentials

if TYPE_CHECKING:
    from omni_proto.v1.coordinator_pb2_grpc import CoordinatorAsyncStub

_TOKEN_HEADER = "omni-token"
_OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")
_HUNG_UP = ("Socket closed", "reset by peer", "Broken pipe", "Handshake read failed", "ALERT")


class Coordinators:
    """The addresses of a fleet's coordinators, and the credentials that a client connects with."""

    def __init__(self, addresses: Sequence[str], credentials: Credentials = NO_CREDENTIALS) -> None:
        self.addresses, self.credentials = list(addresses), credentials
        keys = credentials.keys
        self.metadata = ((_TOKEN_HEADER, keys.token),) if keys else ()
        self._channel_credentials, self._server_name = None, None
        if credentials.grpc_tls:
            self._channel_credentials = channel_credentials(credentials.grpc_tls)
        elif keys:
            self._channel_credentials = grpc.ssl_channel_credentials(keys.accepted_cas, keys.key, keys.cert)
            self._server_name = keys.NAME

    def __str__(self) -> str:
        return ",".join(self.addresses)

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator["CoordinatorAsyncStub"]:
        async with open_channel(address, self._channel_credentials, self._server_name) as channel:
            yield CoordinatorStub(channel)

    def explain(self, error: grpc.aio.AioRpcError) -> str:
        """Completes the sentence "coordinator X ...". The same cause always gives the same words."""
        details, code = error.details() or "", error.code()
        theirs = "TLS certificates" if self.credentials.grpc_tls else "cluster secret"
        if code in (code.FAILED_PRECONDITION, code.INVALID_ARGUMENT, code.UNAUTHENTICATED):
            return f"refuses this process: {details}"
        if "WRONG_VERSION_NUMBER" in details:
            return f"is not encrypted; give it the {theirs} too"
        if "is not in peer certificate" in details or "Hostname Verification" in details:
            return "has a certificate that does not name that address"
        if "CERTIFICATE_VERIFY_FAILED" in details or "certificate signature failure" in details:
            return f"does not have this process's {theirs}"
        if "failed to connect" in details and any(sign in details for sign in _HUNG_UP):
            return "hangs up at once, as it does if this process lacks its cluster secret or a certificate"
        return "cannot be reached"


def listen(server: grpc.aio.Server, address: str, credentials: Credentials) -> int:
    """Adds a listening port to the server, and returns its number."""
    if credentials.grpc_tls:
        credentials.grpc_tls.context(is_server=True)  # gRPC would not say what is wrong with them.
        cert, key, ca = credentials.grpc_tls.read()
        assert cert and key
    elif keys := credentials.keys:
        cert, key, ca = keys.cert, keys.key, keys.accepted_cas
    else:
        return server.add_insecure_port(address)
    return server.add_secure_port(address, grpc.ssl_server_credentials([(key, cert)], ca, ca is not None))


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, tokens: Sequence[str]) -> None:
        self._tokens = [token.encode() for token in tokens]

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        presented = str(dict(handler_call_details.invocation_metadata).get(_TOKEN_HEADER, ""))
        is_open = handler_call_details.method.startswith(_OPEN_SERVICES)
        encoded = presented.encode(errors="replace")
        if is_open or any(hmac.compare_digest(encoded, token) for token in self._tokens):
            return await continuation(handler_call_details)

        async def refuse(_: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            reason = "it has a different cluster secret" if presented else "it has no cluster secret"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

        return grpc.stream_stream_rpc_method_handler(refuse)
