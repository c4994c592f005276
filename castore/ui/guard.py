"""What every request must show before it reaches a page.

Other users of the machine can reach loopback, so there is a token. Any site that the browser
visits can send requests here too: its own name in Host gives away DNS rebinding, and its own
Origin gives away a forged form.
"""

import hashlib
import re
import secrets

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")  # a tunnel has any port
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard(BaseHTTPMiddleware):
    def __init__(self, app: ASGIApp, token: str, read_only: bool) -> None:
        super().__init__(app)
        self._token, self._read_only = token, read_only
        # Cookies know nothing of ports, so each console names its own.
        self._cookie = f"castore-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        if refusal := self._refusal(request):
            response: Response = PlainTextResponse(f"{refusal}\n", 403)
        else:
            response = await call_next(request)
            if "token" in request.query_params:
                response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
        response.headers.update(_HEADERS)
        return response

    def _refusal(self, request: Request) -> str:
        host, changes = request.headers.get("host", ""), request.method not in ("GET", "HEAD")
        if not _LOOPBACK.fullmatch(host):
            return "This console answers only to 127.0.0.1 and localhost."
        own, origin = f"http://{host}", request.headers.get("origin")
        if origin != own and (changes or origin is not None):
            return "This request did not come from one of the console's own pages."
        given = (request.query_params.get("token", ""), request.cookies.get(self._cookie, ""))
        if not any(secrets.compare_digest(each.encode(), self._token.encode()) for each in given):
            return "Open the address that `castore ui` printed, with its token."
        if self._read_only and (changes or request.scope["path"].startswith("/do/")):
            return "This console is read-only. Start it without --read-only to change the store."
        return ""
