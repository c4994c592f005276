"""The console's socket, on loopback, and its server."""

import secrets
import socket
from contextlib import suppress

import uvicorn

from castore.errors import Error
from castore.storage.root import Root
from castore.ui.app import make_app

_HOST, _USUAL_PORT = "127.0.0.1", 7411
_GRACE_S = 5


class Server:
    """It listens from the moment it is made, so its address works as soon as it is printed."""

    def __init__(self, root: Root, port: int | None, *, read_only: bool) -> None:
        token = secrets.token_urlsafe(24)
        self._socket = _listen(port)
        self._app = make_app(root, token, read_only=read_only)
        self.url = f"http://{_HOST}:{self._socket.getsockname()[1]}/?token={token}"

    def run(self) -> None:
        config = uvicorn.Config(
            self._app,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=_GRACE_S,
        )
        uvicorn.Server(config).run([self._socket])


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(Error):
            return _listen(_USUAL_PORT)
    try:
        listener = socket.create_server((_HOST, port or 0))
    except OSError as error:
        raise Error(
            f"can't listen on port {port}: {error.strerror}",
            hint="choose another --port, or 0 for any free one",
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener
