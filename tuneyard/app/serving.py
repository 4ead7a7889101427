"""Serves the app and MLflow's UI on loopback, until a signal ends both."""

import socket
from contextlib import ExitStack, suppress

import streamlit as st
import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from streamlit import net_util
from streamlit.web import bootstrap

from tuneyard.app.mlflow_ui import HOST, MlflowUi, listen
from tuneyard.app.sources import UPLOAD_MB
from tuneyard.report.plotting import ACCENT
from tuneyard.report.terminal import Terminal
from tuneyard.spec.tracking import tracking_uri

_PORT = 8501
_OWN_NAMES = [HOST, "localhost"]
# These outrank the user's own Streamlit configuration.
_OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.showErrorLinks": False,
    "client.toolbarMode": "minimal",
    "global.developmentMode": False,
    "logger.level": "error",
    "server.address": HOST,
    "server.baseUrlPath": "",
    "server.enableAgentApi": False,
    "server.enableCORS": True,
    "server.enableXsrfProtection": True,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": UPLOAD_MB,
    "theme.base": "light",  # The report's plots are drawn for it.
    "theme.baseFontSize": 15,
    "theme.font": "sans-serif",
    "theme.primaryColor": ACCENT,
}


def serve(port: int | None, mlflow: str | None, mlflow_port: int | None) -> None:
    terminal, store = Terminal(), tracking_uri(mlflow)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(port, _PORT, "--port"))
        tracking = MlflowUi(store, named=mlflow is not None)
        stack.enter_context(tracking.serving(mlflow_port, terminal.warn))
        server = _server(listener, tracking)
        terminal.say(f"Tuneyard: http://{HOST}:{listener.getsockname()[1]}", "bold")
        if tracking.address:
            terminal.say(f"MLflow:   {tracking.address}")
        terminal.say("Ctrl-C stops serving. Searches that are running go on.", "dim")
        with suppress(KeyboardInterrupt):  # The ordinary way to end.
            server.run([listener])


def _server(listener: socket.socket, tracking: MlflowUi) -> uvicorn.Server:
    """Not `streamlit run`, which puts the script's folder on `sys.path` and picks its own port."""
    bootstrap.load_config_options(_OPTIONS | {"server.port": listener.getsockname()[1]})
    # To judge a request from another origin, Streamlit would ask outside hosts for our address.
    net_util.get_external_ip = net_util.get_internal_ip = lambda: None

    from tuneyard.app.views import pages  # Only now, or Streamlit would warn of its caches.

    def draw() -> None:
        pages.draw(tracking)

    # The app starts programs, so no other site may pass for it by name or put it in a frame.
    guards = [Middleware(TrustedHostMiddleware, allowed_hosts=_OWN_NAMES), Middleware(_unframed)]
    app = st.App(draw, middleware=guards)
    return uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=3))


def _unframed(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Frame-Options"] = "DENY"
            await send(message)

        await app(scope, receive, marked)

    return guarded
