"""The token of the real `ui` command, on the app and on MLflow's UI."""

import http.client
import http.server
import os
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect
from support.app import box, mlflow_link, mode, press, serving, state, upload, visit, wait_until
from support.browser import browser

pytestmark = pytest.mark.slow

SOCKET = "/_stcore/stream"
EXPERIMENTS = "/ajax-api/2.0/mlflow/experiments"
SPACE = """
import os
from ray import tune
from tuneyard import SearchSpace

def train(config):
    open({seen!r}, "w").write(str(os.environ))
    tune.report(dict(val_loss=1.0))

SPACE = SearchSpace(trainable=train, params=dict(x=tune.uniform(0, 1)), metric="val_loss")
"""
OPENS = """address => new Promise(answer => {
    const socket = new WebSocket(address.replace("http", "ws"), "streamlit");
    socket.onopen = () => answer(true);
    socket.onerror = () => answer(false);
})"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("guarded")


@pytest.fixture(scope="module")
def chromium():
    with browser() as started:
        yield started


@pytest.fixture(scope="module")
def app(chromium, home):
    with serving(home, "--mlflow", "sqlite:///runs.db") as served:
        yield served


@pytest.fixture
def page(chromium):
    """In a browser that has no cookie yet."""
    with chromium.new_context() as context:
        yield context.new_page()


@contextmanager
def listening(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class BlankPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


def forwarding(address):
    """Another local port that leads to `address`, as `ssh -L` makes."""

    def copy(source, target):
        with suppress(OSError):
            while received := source.recv(65536):
                target.sendall(received)
            target.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as far:
                threading.Thread(target=copy, args=(self.request, far), daemon=True).start()
                copy(far, self.request)

    return listening(Tunnel)


def ask(address, path, headers=None, method="GET", sock=None):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.sock = sock
    connection.request(method, path, headers=headers or {})
    with connection.sock:
        return connection.getresponse()


def test_without_the_token_there_is_no_page_and_no_socket(app, page):
    wrong = "0" * len(app.token)
    for address in (app.address, app.mlflow):
        for query in ("", "?token=", f"?token={wrong}", "?token=é"):
            assert page.goto(f"{address}/{query}").status == 401
            expect(page.locator("body")).to_contain_text("address that `tuneyard ui` printed")
    page.goto(app.address)
    assert not page.evaluate(OPENS, app.address + SOCKET)

    guessed = {"Cookie": f"tuneyard-1={wrong}", "Authorization": f"Bearer {wrong}"}
    for method, address, path in [
        ("GET", app.address, "/_stcore/health"),
        ("GET", app.address, "/media/report.html"),
        ("PUT", app.address, "/_stcore/upload_file/a/b"),
        ("GET", app.mlflow, "/health"),
        ("POST", app.mlflow, f"{EXPERIMENTS}/create"),
    ]:
        assert ask(address, path, guessed, method).status == 401
    assert ask(app.mlflow, "/health", {"Authorization": f"Bearer {app.token}"}).status == 200


def test_the_token_leaves_the_address_and_links_to_a_form_work(app, page):
    visit(page, app.link(trials=7, lr="loguniform(1e-5,1e-3)", more="--seed 3"))
    assert "token" not in page.url and app.token not in str(page.context.cookies())
    expect(box(page, "Trials")).to_have_value("7")
    expect(page.get_by_test_id("stCode").last).to_contain_text("'loguniform(1e-5,1e-3)'")
    assert page.evaluate(OPENS, app.address + SOCKET)

    with listening(BlankPage) as other:
        page.goto(other.replace("127.0.0.1", "localhost"))  # Another site, such as a wiki.
        page.set_content(f'<a href="{app.address}/?trials=9&token=stale">A form</a>')
        page.get_by_role("link").click()
    expect(box(page, "Trials")).to_have_value("9")
    assert "token" not in page.url


def test_a_page_on_another_port_gets_nothing_though_the_browser_has_the_cookie(app, page):
    page.goto(f"{app.address}/_stcore/health?token={app.token}")
    with listening(BlankPage) as other:
        page.goto(other)
    assert not page.evaluate(OPENS, app.address + SOCKET)
    for tag in ("img", "iframe"):
        with page.expect_response(f"{app.address}/favicon.png?{tag}") as answer:
            page.set_content(f'<{tag} src="{app.address}/favicon.png?{tag}">')
        assert answer.value.status == 403
    page.evaluate(
        """address => fetch(address, {
            method: "POST", credentials: "include", body: '{"name": "planted"}',
            headers: {"Content-Type": "application/json"},
        }).catch(() => null)""",
        f"{app.mlflow}{EXPERIMENTS}/create",
    )
    page.goto(f"{app.mlflow}{EXPERIMENTS}/search?max_results=9")
    assert "Default" in page.content() and "planted" not in page.content()


def test_the_app_cannot_be_framed_or_reached_under_another_name(app):
    bearer = {"Authorization": f"Bearer {app.token}"}
    assert ask(app.address, "/", bearer).headers["X-Frame-Options"] == "DENY"
    assert ask(app.address, "/", bearer | {"Host": "rebound.example"}).status == 400


@pytest.mark.skipif(os.geteuid() != 0 or not psutil.LINUX, reason="Acts as a second account.")
def test_the_cookie_is_useless_to_the_account_behind_another_port(app):
    cookie = {"Cookie": ask(app.address, f"/?token={app.token}").headers["Set-Cookie"]}
    for address in (app.address, app.mlflow):
        assert ask(address, "/", cookie).status == 200
        os.seteuid(65534)
        try:
            theirs = socket.socket()
        finally:
            os.seteuid(0)
        theirs.connect(("127.0.0.1", urlsplit(address).port))
        assert ask(address, "/", cookie, sock=theirs).status == 401


def test_two_apps_work_at_once_and_one_through_a_forwarded_port(app, page, tmp_path):
    with serving(tmp_path, "--mlflow", "off") as second, forwarding(second.address) as near:
        visit(page, app.link())
        assert page.goto(near).status == 401
        visit(page, f"{near}/?token={second.token}")
        for address in (app.address, near):
            visit(page, address)
            mode(page, "Data", "File")
            upload(page, "Training file", "rows.csv", b"x,y\n1,2\n")


def test_a_search_never_sees_the_token_and_its_link_opens_mlflow(app, home, page):
    (home / "mine.py").write_text(SPACE.format(seen=str(home / "seen")))
    link = app.link(space="mine.py", more="--debug", trials=1)
    visit(page, link.replace("127.0.0.1", "localhost"))  # The cookie is then this name's.
    press(page, "Start search")
    expect(state(page)).to_have_text("finished")
    wait_until(lambda: "/runs/" in mlflow_link(page))
    with page.expect_popup() as opened:
        page.get_by_role("link", name="MLflow run").click()
    expect(opened.value.get_by_text("tuneyard.search").first).to_be_visible()

    ui = psutil.Process(app.process.pid)
    told = [str([one.cmdline(), one.environ()]) for one in (ui, *ui.children(recursive=True))]
    assert app.token not in page.content() + "".join(told)
    written = b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())
    assert (home / "seen").exists() and app.token.encode() not in written
