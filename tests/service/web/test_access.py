"""Tokens, request ids and logs."""

import json
import socket
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

import hlokiln
from hlokiln.errors import ServiceError
from service.cli import main
from service.web import tokens
from tests.service.harness import Server, new_module, problem, wait_for


def token_command(folder, *words, status=0):
    result = CliRunner().invoke(main, ["token", *words, f"--data-dir={folder}"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output.strip()


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    secrets = {
        scope: token_command(folder / "data", "create", scope, f"--scope={scope}")
        for scope in ("read", "compile", "admin")
    }
    with Server(folder, "--log-format=json", "--upload-seconds=3") as server:
        server.secrets = secrets
        yield server
    stored = (server.data_dir / "tokens.json").read_text()
    assert not [secret for secret in secrets.values() if secret in server.log + stored]


@pytest.mark.parametrize(
    ("method", "route", "body", "statuses"),
    [
        ("GET", "/readyz", None, [200, 200, 200, 200]),
        ("GET", "/stats", None, [401, 200, 200, 200]),
        ("GET", "/metrics", None, [401, 200, 200, 200]),
        ("GET", "/artifacts/" + "0" * 64, None, [401, 404, 404, 404]),
        ("POST", "/missing", {"digests": []}, [401, 200, 200, 200]),
        ("POST", "/compile", {"module": new_module()}, [401, 403, 200, 200]),
        ("POST", "/warm", {"modules": []}, [401, 403, 202, 202]),
        ("POST", "/warm", {"modules": [], "pin": "v1"}, [401, 403, 403, 202]),
        ("DELETE", "/entries/" + "0" * 64, None, [401, 403, 403, 404]),
        ("PUT", "/pins/v1/" + "0" * 64, None, [401, 403, 403, 404]),
        ("PUT", "/artifacts/" + "0" * 64, None, [401, 403, 403, 405]),
    ],
)
def test_what_each_scope_may_do(guarded, method, route, body, statuses):
    callers = [{}, *map(bearer, guarded.secrets.values())]
    assert [guarded.request(method, route, json=body, headers=headers).status for headers in callers] == statuses


def test_the_client_sends_its_token(guarded, monkeypatch):
    with pytest.raises(ServiceError, match="needs a bearer token"):
        guarded.client.compile(new_module())
    monkeypatch.setenv("HLOKILN_TOKEN", guarded.secrets["compile"] + "\r\n")
    assert hlokiln.Client(guarded.url).compile(new_module()).cache == "miss"
    with pytest.raises(ServiceError, match="unknown or revoked"):
        hlokiln.Client(guarded.url, token="mistyped").compile(new_module())


def test_tokens_are_created_and_revoked_without_a_restart(guarded):
    headers = bearer(token_command(guarded.data_dir, "create", "laptop"))
    wait_for(lambda: guarded.get("/stats", headers).status == 200)
    assert "already" in token_command(guarded.data_dir, "create", "laptop", status=1)
    assert "laptop" in token_command(guarded.data_dir, "list")
    token_command(guarded.data_dir, "revoke", "laptop")
    wait_for(lambda: guarded.get("/stats", headers).status == 401)
    assert "no token" in token_command(guarded.data_dir, "revoke", "laptop", status=1)


def test_with_tokens_any_host_name_is_served_but_other_origins_are_refused(guarded):
    headers = bearer(guarded.secrets["read"]) | {"Host": "kiln.example"}
    assert guarded.get("/stats", headers).status == 200
    assert "other origins" in problem(guarded.get("/stats", headers | {"Origin": "https://pages.example"}), 403)


def test_a_lost_emptied_or_damaged_tokens_file_refuses_everyone(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_RELOAD_SECONDS", -1)
    path = tmp_path / "tokens.json"
    keyring = tokens.Keyring(path)
    assert keyring.scope("") == "admin"
    secret = tokens.create(path, "only", "read")
    assert (keyring.scope(secret), keyring.scope("")) == ("read", None)
    for mishap in (lambda: tokens.revoke(path, "only"), lambda: path.write_text("{"), path.unlink):
        mishap()
        assert keyring.scope(secret) is keyring.scope("") is None


def test_logs_are_json_with_the_requests_id(guarded):
    headers = bearer(guarded.secrets["compile"])
    reply = guarded.post(new_module(), headers | {"X-Request-Id": "build-17"})
    assert reply.headers["X-Request-Id"] == "build-17"
    refusal = guarded.post("nonsense", headers | {"X-Request-Id": "not an id"})
    lines = {line["request_id"]: line for line in map(json.loads, guarded.log.splitlines())}
    assert lines["build-17"]["key"] == reply.json()["key"]
    assert lines[refusal.headers["X-Request-Id"]]["status"] == 400
    assert "not an id" not in lines


def test_a_slow_upload_is_cut_off_and_delays_no_one(guarded):
    address, secret = urlsplit(guarded.url), guarded.secrets["compile"]
    with socket.create_connection((address.hostname, address.port), timeout=60) as slow:
        head = f"POST /compile HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {secret}\r\nContent-Length: 99\r\n"
        slow.sendall(f"{head}\r\nHloModule".encode())
        assert guarded.post(new_module(), bearer(secret)).status == 200
        assert slow.makefile("rb").read().startswith(b"HTTP/1.1 408")
