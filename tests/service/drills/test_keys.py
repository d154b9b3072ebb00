"""The commands and the steps of docs/access.md: making keys, adopting an unsigned store, and rotating."""

import subprocess
import sys

import pytest

from tests.service.harness import FIRST_HOST, HLOKILN, Server, Worker, create_key, environment, problem
from tests.service.load import module, shift_of


def run(*words, **variables):
    return subprocess.run([HLOKILN, *map(str, words)], env=environment(**variables), capture_output=True, text=True)


def test_a_store_is_adopted_and_its_key_rotated_with_no_compile(tmp_path, redis, released, monkeypatch):
    first, second = tmp_path / "first.key", tmp_path / "second.key"
    old, new = run("key", "create", first).stdout.strip(), create_key(second)
    assert (first.stat().st_mode & 0o777, run("key", "show", first).stdout.strip()) == (0o600, old)
    assert "never overwritten" in run("key", "create", first).stderr
    second.write_bytes(b"\xef\xbb\xbf" + second.read_bytes().replace(b"\n", b"\r\n"))
    store = f"--redis-url={redis.url}"

    with Server(tmp_path, store) as server:
        key = server.wait_for_job(*server.warm(module(7), pin="v1", target=FIRST_HOST))["result"]["key"]
    assert "entries  1 signed," in run("key", "sign-store", store, "--signing-key", first, "--adopt-unsigned").stdout

    with Server(tmp_path, store, "--workers=0", f"--signing-key={second}", HLOKILN_TRUSTED_KEYS=old) as server:
        monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", f"{old},{new}")
        assert (server.client.compile(module(7), FIRST_HOST).cache, server.client.fetch(key).signer) == ("hit", old)
        rotated = run("key", "sign-store", store, "--signing-key", second, HLOKILN_TRUSTED_KEYS=old)
        assert rotated.stdout.count("0 signed already, 0 skipped") == 4, rotated

    with Server(tmp_path, store, "--workers=0", f"--signing-key={second}") as server:
        monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", new)
        assert shift_of(bytes(server.client.compile(module(7), FIRST_HOST))) == 7
        assert (server.stats()["compiles"], len(server.get("/pins").json()["pins"])) == (1, 1)
        assert server.metric("hlokiln_untrusted_total") == 0
        program = "import hlokiln, sys; print(hlokiln.Client().compile(sys.argv[1]).load()(1.0)[0])"
        variables = environment(PYTHONPATH=released["PYTHONPATH"], HLOKILN_URL=server.url)
        printed = subprocess.check_output([sys.executable, "-c", program, module(7)], env=variables, cwd=tmp_path)
        assert printed == b"8.0\n"  # The first release's client reads a signed artifact.


def test_nodes_that_do_not_trust_each_other_say_so(tmp_path, redis):
    workers_key = create_key(tmp_path / "worker.key")
    api_key = create_key(tmp_path / "api.key")
    flags = [f"--redis-url={redis.url}", "--workers=0"]
    with Worker(tmp_path, redis, "--signing-key=worker.key", "--signed-jobs-only", HLOKILN_TRUSTED_KEYS=api_key):
        with Server(tmp_path, *flags, "--signing-key=api.key") as server:
            assert "not signed by a key that this node trusts" in problem(server.post(module(1)), 503)
        with Server(tmp_path, *flags, HLOKILN_TRUSTED_KEYS=workers_key) as server:
            assert "--signed-jobs-only" in problem(server.post(module(2)), 503)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["key", "show", __file__], "not an unencrypted Ed25519"),
        (["serve", "--signed-jobs-only"], "needs --signing-key"),
    ],
)
def test_a_wrong_setting_is_named(words, message):
    assert message in run(*words).stderr
