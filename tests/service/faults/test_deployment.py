"""The deployment files, as far as they run without Docker or Kubernetes; Redis over TLS; and openapi.yaml."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import urllib3
import yaml

import hlokiln
from service.web import tokens
from tests.service.harness import (
    HLOKILN,
    ROOT,
    Logged,
    Server,
    create_key,
    environment,
    free_port,
    new_module,
    wait_for,
)


def start(command, log, **options):
    process = Logged()
    process.launch(command, log, cwd=log.parent, **options)
    return process


def test_the_compose_files_commands_make_a_fleet(tmp_path):
    redis_port, port = free_port(), free_port()
    text = re.sub(r"\$\{REDIS_PASSWORD[^}]*\}", "sesame42", (ROOT / "docker-compose.yml").read_text())
    public_key = create_key(tmp_path / "signing.key")
    text = text.replace("${HLOKILN_SIGNING_KEY:-}", "signing.key").replace("${HLOKILN_SIGNING_KEY:+1}", '"1"')
    text = text.replace("${HLOKILN_TRUSTED_KEYS:-}", '""')
    services = yaml.safe_load(text.replace("@redis:6379", f"@127.0.0.1:{redis_port}"))["services"]
    assert "ports" not in services["redis"]
    dockerfile = (ROOT / "Dockerfile").read_text()
    # Without a container's isolation, the nodes must use loopback, a free port and a temporary folder.
    moved = {"HLOKILN_HOST": "127.0.0.1", "HLOKILN_PORT": str(port), "HLOKILN_DATA_DIR": str(tmp_path / "data")}
    image = dict(re.findall(r"(HLOKILN_\w+)=(\S+)", dockerfile))
    assert moved.keys() <= image.keys()
    variables = {name: environment(**image | moved | services[name]["environment"]) for name in ("api", "worker")}
    health_check = [sys.executable, *json.loads(re.search(r"HEALTHCHECK.*\n\s*CMD (.*)", dockerfile)[1])[1:]]

    def is_healthy():
        return subprocess.run(health_check, env=variables["api"], capture_output=True).returncode == 0

    assert not is_healthy()
    token = subprocess.check_output([HLOKILN, "token", "create", "ci"], env=variables["api"], text=True)
    with ExitStack() as running:
        command = [*services["redis"]["command"], "--bind", "127.0.0.1", "--port", str(redis_port)]
        running.enter_context(start(command, tmp_path / "redis.log")).wait_for_log("Ready to accept")
        for name in ("api", "worker"):
            command = [HLOKILN, *services[name]["command"]]
            running.enter_context(start(command, tmp_path / f"{name}.log", env=variables[name]))
        wait_for(is_healthy)
        assert hlokiln.Client(f"http://127.0.0.1:{port}", token=token).compile(new_module()).signer == public_key
    lines = [json.loads(line) for line in (tmp_path / "worker.log").read_text().splitlines()]
    assert sum("key" in line for line in lines) == 1


def test_the_kubernetes_examples_commands_make_a_fleet_with_the_alerts_metrics(tmp_path, redis):
    text = (ROOT / "examples/kubernetes.yaml").read_text().replace("=/keys/", "=").replace("=/tokens/", "=")
    pods = [each["spec"]["template"]["spec"] for each in yaml.safe_load_all(text) if each["kind"] == "Deployment"]
    (api,), (worker,) = (pod["containers"] for pod in pods)
    api_key, worker_key = create_key(tmp_path / "api.key"), create_key(tmp_path / "worker.key")
    token, port = tokens.create(tmp_path / "tokens.json", "ci", "compile"), free_port()
    variables = environment(
        HLOKILN_REDIS_URL=redis.url, HLOKILN_TRUSTED_KEYS=f"{api_key},{worker_key}", HLOKILN_PORT=str(port)
    )
    url = f"http://127.0.0.1:{port}"
    with (
        start([HLOKILN, *api["args"]], tmp_path / "api.log", env=variables) as node,
        start([HLOKILN, *worker["args"]], tmp_path / "worker.log", env=variables),
    ):
        node.wait_for_log("running on")
        assert hlokiln.Client(url, token=token).compile(new_module()).signer == worker_key
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_for(lambda probe=probe: urllib3.request("GET", url + api[probe]["httpGet"]["path"]).status == 200)
        metrics = urllib3.request("GET", f"{url}/metrics", headers={"Authorization": f"Bearer {token}"}).data.decode()
    watched = set(re.findall(r"hlokiln_\w+", (ROOT / "examples/alerts.yml").read_text()))
    assert watched - set(re.findall(r"(?m)^\w+", metrics)) == set(re.findall(r"hlokiln_\w+", text))


@pytest.mark.parametrize(
    "command",
    [
        "promtool check rules examples/alerts.yml",
        "promtool test rules tests/service/faults/alerts_test.yml",
        "kubernetes-validate --strict examples/kubernetes.yaml",
    ],
)
def test_an_example_passes_its_own_tool(command):
    if not shutil.which(tool := command.split()[0]):
        pytest.skip(f"{tool} is not installed")
    ended = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_redis_over_tls(tmp_path):
    port, certificate = free_port(), tmp_path / "redis.crt"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout redis.key -out redis.crt -subj /CN=redis -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-cert-file redis.crt --tls-key-file redis.key"
    command = ["redis-server", *options.split(), "--tls-auth-clients", "no", "--requirepass", "p@ss/word"]
    with start(command, tmp_path / "redis.log") as redis:
        redis.wait_for_log("Ready to accept")
        url = f"rediss://:p%40ss%2Fword@127.0.0.1:{port}/3?ssl_ca_certs={certificate}"
        with Server(tmp_path, HLOKILN_REDIS_URL=url) as server:
            assert server.compile(new_module())["cache"] == "miss"
    assert not re.search("p@ss|p%40ss|Traceback", server.log)


def test_schemathesis_finds_no_500_and_no_undocumented_reply(tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Server(tmp_path) as server:
        command = [Path(HLOKILN).with_name("schemathesis"), "run", ROOT / "openapi.yaml", f"--url={server.url}"]
        command += [f"--checks={checks},response_headers_conformance", "--seed=1", "--max-examples=20"]
        command += ["--phases=examples,coverage,fuzzing", "--suppress-health-check=all"]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "Traceback" not in server.log
