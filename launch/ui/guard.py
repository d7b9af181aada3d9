"""Who may use the pages: a browser on this host that has the token, and no other site that is open in it.

The token travels in each address. A cookie would be sent to every other port of this host too.
"""

import hmac
from typing import Any

from flask import Flask, Response, request

_MAX_FORM_BYTES = 64 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src data:; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _refusal(token: str) -> str | None:
    # A name that someone else controls may resolve to this host. The port is free, for the sake of SSH tunnels.
    if request.host.partition(":")[0] not in ("127.0.0.1", "localhost"):
        return "This page answers only at 127.0.0.1 or localhost."
    if request.origin not in (None, f"http://{request.host}"):
        return "This page takes no requests from other sites."
    if not hmac.compare_digest(request.args.get("token", "").encode(), token.encode()):
        return "This page needs its token. Open the address that `fedloom ui` has printed."
    return None


def guard(app: Flask, token: str) -> None:
    app.config["MAX_CONTENT_LENGTH"] = _MAX_FORM_BYTES

    @app.before_request
    def refuse() -> Response | None:
        reason = _refusal(token)
        return Response(f"{reason}\n", 403, mimetype="text/plain") if reason else None

    @app.url_defaults
    def add_token(endpoint: str, values: dict[str, Any]) -> None:
        values["token"] = token

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response
