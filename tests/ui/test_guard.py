"""Who gets an answer from `fedloom ui`."""

import http.client
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from fedloom.launch.ui.server import make_app
from support.federation import TABLE, Consortium, offered, states


def status_of(address, target, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.request(method, target, headers=headers)
    return connection.getresponse().status


def test_only_its_own_page_with_the_token_can_read_or_decide(tmp_path, cli, address_of):
    site = Consortium(tmp_path).site("va")
    job = offered(site, TABLE)
    address = address_of(site.folder)
    token = urlsplit(address).query
    port = urlsplit(address).port
    listening = [one.laddr for one in psutil.Process(cli.started[0].pid).net_connections() if one.status == "LISTEN"]
    assert listening == [("127.0.0.1", port)]

    for method, path in [("GET", "/"), ("GET", "/static/live.js"), ("POST", f"/offers/{job.id}/approve")]:
        for query in ("", "token=", "token=%C3%A9", token[:-1]):
            assert status_of(address, f"{path}?{query}", method) == 403
        for host in ("example.org", f"127.0.0.1.example.org:{port}"):
            assert status_of(address, f"{path}?{token}", method, Host=host) == 403
        for origin in ("http://example.org", "null", f"http://127.0.0.1:{port + 1}"):
            assert status_of(address, f"{path}?{token}", method, Origin=origin) == 403
    assert status_of(address, f"/offers/{job.id}/approve?{token}") == 405
    assert states(site) == ["pending"]

    assert status_of(address, f"/?{token}", Host="localhost:9000") == 200  # through a tunnel
    assert status_of(address, f"/offers/{job.id}/approve?{token}", "POST", Origin=f"http://127.0.0.1:{port}") == 303
    assert states(site) == ["approved"]


@pytest.mark.parametrize("name", ["../outside", "{outside}", "link/../../outside", ""])
def test_a_request_names_no_folder_but_a_listed_run(tmp_path, name):
    outside = tmp_path / "outside"
    for folder in (outside, tmp_path / "runs"):
        folder.mkdir()
    (outside / "job.yaml").write_text("rounds: 1")
    (outside / "metrics.jsonl").write_text('{"round": 1}\n')
    browser = make_app(tmp_path / "runs", "t").test_client()
    for path in ("/compare", "/report"):
        answer = browser.get(path, query_string={"token": "t", "run": name.format(outside=outside)})
        assert answer.status_code == 404 and "There is no run" in answer.text


def test_a_wrong_folder_or_a_taken_port_is_named(cli):
    assert "absent is not a folder" in cli("ui", "absent", code=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in cli("ui", ".", "--port", taken.getsockname()[1], code=2)


def test_it_imports_no_torch():
    code = "import sys, fedloom.launch.ui.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
