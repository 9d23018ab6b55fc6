"""The hub's own HTTP client, against a server on loopback that fails in the ways that networks do."""

import http.server
import threading

import huggingface_hub.constants
import pytest


class Failing(http.server.BaseHTTPRequestHandler):
    """As a proxy it refuses. As the hub it promises a file, and sends what cannot be unpacked."""

    def do_CONNECT(self):
        self.send_error(407)

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "0" * 40, "ETag": '"abc"', "Content-Length": "8"}.items():
            self.send_header(name, value)
        if self.command == "GET":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"not gzip")

    def log_message(self, *message):
        pass


@pytest.mark.parametrize(("role", "cause"), [("proxy", "ProxyError"), ("hub", "DecodingError")])
def test_a_network_error_is_a_message(role, cause, cli, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Failing) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{running.server_port}"
        monkeypatch.setenv("https_proxy", f"http://{address}")
        monkeypatch.setenv("no_proxy", "" if role == "proxy" else "127.0.0.1")
        endpoint = f"{'https' if role == 'proxy' else 'http'}://{address}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        huggingface_hub.close_session()
        try:
            result = cli("convert", "ddpm-cifar10", "--out", tmp_path / "model")
        finally:
            huggingface_hub.close_session()
            running.shutdown()
    assert result.status == 1
    assert f"Could not download google/ddpm-cifar10-32 from huggingface.co ({cause})" in result.err
