"""Who may ask, and what a browser may do with the answer."""

import hmac
from typing import Final

from flask import Flask, Response, make_response, redirect, render_template, request

from dagdispatch.dashboard.peers import is_this_user
from dagdispatch.dashboard.serving import plain

ACTION_HEADER: Final = "X-Dagdispatch"
_OPEN: Final = frozenset({"healthz", "readyz", "static", "sign_in"})
_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def protect(app: Flask, token: str | None, server: str) -> None:
    app.before_request(_refuse_other_sites)
    app.after_request(_add_headers)
    if token:
        _require(app, token, server)


def admit_only_this_user(app: Flask) -> None:
    """For loopback with no token. Metrics show no log, and a scraper is often another user."""

    @app.before_request
    def check() -> Response | None:
        known = request.environ
        peer = known["REMOTE_ADDR"], int(known["REMOTE_PORT"])
        if request.endpoint in {*_OPEN, "metrics"} or is_this_user(peer, int(known["SERVER_PORT"])):
            return None
        return plain(
            "Without a token, only the user who started this dashboard gets in. For others, or "
            "behind a proxy, start it with DAGDISPATCH_DASHBOARD_TOKEN set.",
            403,
        )


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _refuse_other_sites() -> Response | None:
    """Refuse an action from another site.

    A browser lets a site add our header only after a preflight, and none is ever granted.
    """
    if request.method != "POST" or request.endpoint == "sign_in":
        return None
    site = request.headers.get("Sec-Fetch-Site", "same-origin")
    if ACTION_HEADER in request.headers and site == "same-origin":
        return None
    return plain(f"An action needs the {ACTION_HEADER} header, and this page as its origin.", 403)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode(errors="replace"))


def _require(app: Flask, token: str, server: str) -> None:
    def derived(purpose: str) -> str:
        return hmac.digest(token.encode(errors="replace"), purpose.encode(), "sha256").hex()

    # Browsers send a cookie to every port of a host. So it is not the token itself, and each
    # dashboard's has a name of its own.
    cookie, pass_ = f"dagdispatch-{derived(f'name for {server}')[:8]}", derived("dashboard cookie")
    app.jinja_env.globals["signed_in"] = True

    @app.before_request
    def check() -> Response | None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        if (
            request.endpoint in _OPEN
            or (scheme.lower() == "bearer" and _same(bearer, token))
            or _same(request.cookies.get(cookie, ""), pass_)
        ):
            return None
        return _sign_in_page(request.full_path.removesuffix("?"), wrong=False)

    @app.post("/sign-in")
    def sign_in() -> Response:
        wanted = request.form.get("next", "/")
        if not _same(request.form.get("token", ""), token):
            return _sign_in_page(wanted, wrong=True)
        response = make_response(redirect(wanted if _is_own_page(wanted) else "/", 303))
        secure = request.headers.get("Origin", "").startswith("https:")
        response.set_cookie(cookie, pass_, httponly=True, samesite="Lax", secure=secure)
        return response

    @app.post("/sign-out")
    def sign_out() -> Response:
        response = plain("Signed out.")
        response.delete_cookie(cookie)
        return response


def _is_own_page(path: str) -> bool:
    return path.startswith(("/runs/", "/graphs", "/fleet", "/?")) and path.isprintable()


def _sign_in_page(wanted: str, *, wrong: bool) -> Response:
    response = make_response(render_template("sign-in.html", wanted=wanted, wrong=wrong), 401)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
