"""Serves a search's report as a file, at an address that lasts while its page is redrawn.

Streamlit's own download has a new one with each drawing, and a click on the old one is lost.
"""

import hashlib
import os
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from tuneyard.app.searches import Search
from tuneyard.report.page import report_page
from tuneyard.store.folder import SearchFolder

_offered: dict[str, SearchFolder] = {}
"""Only these are served, so that a link cannot have the app read any folder or bucket."""


def address(folder: SearchFolder) -> str:
    key = hashlib.sha256(os.fsencode(str(folder.path))).hexdigest()[:24]
    _offered[key] = folder
    return ROUTE.path.format(key=key)


def _download(request: Request) -> Response:
    folder = _offered.get(request.path_params["key"])
    if not (folder and (review := Search.read(folder).review)):
        return PlainTextResponse("The search cannot be read. Open its page again.", 404)
    name = quote(os.fsencode(f"{folder.path.name}.html"))
    as_file = {"Content-Disposition": f"attachment; filename*=utf-8''{name}"}
    return HTMLResponse(report_page(review), headers=as_file)


ROUTE = Route("/reports/{key}", _download)
