"""MLflow's web application behind a token, since every account can connect to a loopback port."""

import os
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any
from urllib.parse import parse_qs

TOKEN_VARIABLE = "MEDSWEEP_UI_TOKEN"

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Message, Receive, Send], Awaitable[None]]

_FORBIDDEN_BODY = b"The token is missing or invalid. Open the link that `medsweep ui` printed.\n"


class TokenMiddleware:
    """ASGI middleware that exchanges `?token=` for a cookie, and rejects requests with neither."""

    def __init__(self, application: Application, token: str, port: int) -> None:
        self._application, self._token = application, token.encode()
        # Browsers share cookies between the ports of a host, and two UIs may run at once.
        self._cookie = f"medsweep_ui_{port}={token}".encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._application(scope, receive, send)
        elif scope["type"] == "http" and self._has_valid_query_token(scope):
            # The browser keeps the link's fragment, which selects MLflow's page.
            cookie = self._cookie + b"; Path=/; HttpOnly; SameSite=Lax"
            await _send_response(send, 303, [(b"location", b"/"), (b"set-cookie", cookie)], b"")
        elif self._has_cookie(scope):
            await self._application(scope, receive, send)
        elif scope["type"] == "http":
            await _send_response(send, 403, [(b"content-type", b"text/plain")], _FORBIDDEN_BODY)
        else:
            await send({"type": "websocket.close"})

    def _has_valid_query_token(self, scope: Message) -> bool:
        tokens = parse_qs(scope["query_string"].decode("latin-1")).get("token", [])
        return any(secrets.compare_digest(token.encode(), self._token) for token in tokens)

    def _has_cookie(self, scope: Message) -> bool:
        header = b";".join(value for name, value in scope["headers"] if name == b"cookie")
        return any(secrets.compare_digest(c.strip(), self._cookie) for c in header.split(b";"))


async def _send_response(
    send: Send, status: int, headers: list[tuple[bytes, bytes]], body: bytes
) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def run_server(listener: socket.socket, uri: str, token: str) -> None:
    """Serve the store at `uri` on a listening socket until a signal arrives.

    `mlflow server` accepts no middleware, so this configures its application as that command does.
    """
    import uvicorn
    from mlflow.server import constants

    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: uri,
        constants.REGISTRY_STORE_URI_ENV_VAR: uri,
        constants.ARTIFACT_ROOT_ENV_VAR: "./mlruns",
    }
    from mlflow.server.asgi import app

    application = TokenMiddleware(app, token, listener.getsockname()[1])
    # The access log would contain the token.
    config = uvicorn.Config(application, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    try:
        run_server(
            socket.socket(fileno=int(sys.argv[1])),
            os.environ["MLFLOW_TRACKING_URI"],
            os.environ.pop(TOKEN_VARIABLE),
        )
    except KeyboardInterrupt:
        sys.exit(130)
