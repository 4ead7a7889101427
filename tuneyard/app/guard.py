"""Keeps a server on loopback for the user who holds its token.

The printed address has the token, which the browser trades for a cookie. Cookies know no ports. So
the browser also sends ours with the requests of a page on another port, and those are refused by
their origin. And it sends ours to the server on that port, so a cookie holds for one account only.
"""

import hmac
import socket
import sys
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

HOST = "127.0.0.1"
_NO_TOKEN = (
    "This needs Tuneyard's token. Open the address that `tuneyard ui` printed in its terminal, "
    "which ends in ?token=..., and then this link again. Each start of `ui` has a new token."
)
_FOREIGN = "Tuneyard does not answer the pages of other sites or ports."


def run_guarded(app: ASGIApp, listener: socket.socket, token: str) -> None:
    """Serves every route of `app` behind the token, until a signal comes."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("X-Frame-Options", "DENY")
            await send(message)

        own_answer = scope["type"] != "lifespan" and _intercept(HTTPConnection(scope), token)
        await (own_answer or app)(scope, receive, send_unframed)

    config = uvicorn.Config(
        TrustedHostMiddleware(guarded, [HOST, "localhost"]),
        log_level="error",  # The log of requests would hold the token.
        proxy_headers=False,  # Or a client could name another's connection as its own.
        timeout_graceful_shutdown=3,
    )
    uvicorn.Server(config).run([listener])


def _intercept(request: HTTPConnection, token: str) -> ASGIApp | None:
    """A refusal, or a redirect that trades the token for the cookie. None lets the request in."""
    is_socket = request.scope["type"] == "websocket"
    if _is_foreign(request):
        return WebSocketClose() if is_socket else PlainTextResponse(_FOREIGN, 403)
    cookie = hmac.new(token.encode(), _account(request).encode(), "sha256").hexdigest()
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    # Under any name, so that the app's cookie opens MLflow's UI too.
    has_cookie = _is_among(cookie, *request.cookies.values())
    if not (has_cookie or _is_among(token, bearer, request.query_params.get("token", ""))):
        return WebSocketClose() if is_socket else PlainTextResponse(_NO_TOKEN, 401)
    if is_socket or "token" not in request.query_params:
        return None
    redirect = RedirectResponse(request.url.remove_query_params("token"))
    # Named for the port that the browser sees, so that two apps do not replace each other's.
    redirect.set_cookie(f"tuneyard-{request.url.port}", cookie, httponly=True, samesite="lax")
    return redirect


def _is_among(secret: str, *offered: str) -> bool:
    return any(hmac.compare_digest(secret.encode(), one.encode()) for one in offered)


def _is_foreign(request: HTTPConnection) -> bool:
    """Whether a page of another origin made the request. Such a page may only link to us."""
    headers = request.headers
    if origin := headers.get("origin"):
        return origin.partition("://")[2] != headers["host"]
    is_link = headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("same-site", "cross-site") and not is_link


def _account(request: HTTPConnection) -> str:
    """The user id at the client's end of the connection. Empty where the system does not tell."""
    ends = " ".join(
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (request.scope["client"], request.scope["server"])
    )
    with suppress(OSError), Path("/proc/net/tcp").open() as connections:
        # State 01 is "established". A closed connection is listed as root's.
        return next((line.split()[7] for line in connections if f" {ends} 01 " in line), "")
    return ""
