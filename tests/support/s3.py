"""An S3 server on loopback: moto's, or the one that TUNEYARD_TEST_S3 names."""

import io
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager

import pytest

from support.cluster import AWS

# Moto would look through all of its services twice for each request.
_SERVER = """
import functools
from moto.server import DomainDispatcherApplication as Dispatcher, main
Dispatcher.get_backend_for_host = functools.cache(Dispatcher.get_backend_for_host)
main()
"""


@pytest.fixture(scope="session")
def s3_endpoint():
    """A server that is named must accept the keys in `support.cluster.KEYS`."""
    if given := os.environ.get("TUNEYARD_TEST_S3"):
        yield given
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = [sys.executable, "-c", _SERVER, "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(program, env=os.environ | AWS, **quiet) as server:
        try:
            while not _listening(port):
                assert server.poll() is None, "moto's server did not start"
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The address of a new bucket. This process and its children are set up to reach it."""
    from pyarrow.fs import S3FileSystem

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (AWS | {"AWS_ENDPOINT_URL": s3_endpoint}).items():
        monkeypatch.setenv(name, value)
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    S3FileSystem(endpoint_override=s3_endpoint, allow_bucket_creation=True).create_dir(name)
    return f"s3://{name}"


@contextmanager
def relay(endpoint, refuse):
    """The address of a proxy for a server on loopback. `refuse(path)` gives a status, or None."""
    from werkzeug import Request, Response
    from werkzeug.middleware.http_proxy import ProxyMiddleware
    from werkzeug.serving import make_server

    def answer(environ, start_response):
        body = Request(environ).get_data()  # The middleware would drop a chunked one.
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        if status := refuse(environ["REQUEST_URI"]):
            return Response(status=status)(environ, start_response)
        bucket = environ["PATH_INFO"].split("/")[1]
        return ProxyMiddleware(None, {bucket: {"target": endpoint}})(environ, start_response)

    proxy = make_server("127.0.0.1", 0, answer, threaded=True)
    threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{proxy.server_port}"
    finally:
        proxy.shutdown()
