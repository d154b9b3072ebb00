"""The names that the manual promises. Programs depend on them, so a line here may gain words but never lose one."""

import inspect
import pkgutil

import click
import pytest

import emitters
import hlokiln
from service.cli import main

SIGNATURES = {
    "hlokiln:Client": "url=None, *, token=None, timeout=600.0, retries=3, local_cache=None",
    "hlokiln:Client.compile": "self, module, target='host', options=None",
    "hlokiln:Client.fetch": "self, key",
    "hlokiln:Client.close": "self",
    "hlokiln:AsyncClient": "url=None, **settings",
    "hlokiln:AsyncClient.compile": "self, module, target='host', options=None",
    "hlokiln:AsyncClient.fetch": "self, key",
    "hlokiln:AsyncClient.close": "self",
    "hlokiln:Artifact": "data",
    "hlokiln:Artifact.load": "self",
    "hlokiln:Artifact.save": "self, path",
    "hlokiln:Artifact.text": "self, part",
    "hlokiln:load": "artifact",
    "hlokiln:enable": "url=None, *, fallback=True, options=None",
    "hlokiln:disable": "",
    "hlokiln:report": "",
    "hlokiln:jit": "function=None, /, **settings",
    "hlokiln.executable:Executable.__call__": "self, *arguments, donate=False, seed=None",
    "hlokiln.gpu.executable:GpuExecutable.__call__": "self, *arguments, donate=False, seed=None, on_device=False",
    "emitters:compile": "module, target='host', options=None",
    "emitters.gpu:simulate": "module, target='sm_90', options=None, *, reverse=False",
}
ERRORS = """ModuleError MalformedModule InvalidModule UnsupportedModule ModuleTooLarge InvalidRequest ArtifactError
    DeviceError CallFailed CompileFailed ServiceError ServiceUnavailable QueueFull NewerArtifact"""
JIT_SETTINGS = "url client options static_argnums static_argnames donate_argnums donate_argnames fallback"

# Arguments in order, and then flags. A $ marks a flag that is also an HLOKILN_* variable.
FILES = "$--data-dir $--tokens-file"
WORKER = """$--redis-url $--signing-key $--signed-jobs-only $--workers $--job-seconds $--job-memory-bytes
    $--kernel-cache-bytes $--drain-seconds $--log-format"""
COMMANDS = {
    "": "--version",
    "compile": """module -o --output $--target $--allow-excess-precision $--allow-contraction --no-allow-contraction
        $--url""",
    "run": "artifact inputs -o --output --seed $--url",
    "inspect": "artifact --part $--url",
    "export": "artifact --name -o --output $--url",
    "warm": """paths $--target $--allow-excess-precision $--allow-contraction --no-allow-contraction --pin --check
        --json --junit $--url""",
    "serve": f"""$--host $--port $--allow-unauthenticated {FILES} {WORKER} $--parsers $--max-queue $--max-body-bytes
        $--max-held-bytes $--upload-seconds $--worker-wait-seconds $--cache-bytes $--cache-ttl-seconds
        $--memory-cache-bytes""",
    "worker": WORKER,
    "key": "",
    "key create": "file",
    "key show": "file",
    "key sign-store": f"$--signing-key --adopt-unsigned $--redis-url {FILES}",
    "token": "",
    "token create": f"name --scope {FILES}",
    "token list": FILES,
    "token revoke": f"name {FILES}",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_names():
    assert hlokiln.__all__ == [
        "Artifact",
        "AsyncClient",
        "Client",
        "Error",
        "disable",
        "enable",
        "jit",
        "load",
        "report",
    ]
    assert all(issubclass(getattr(hlokiln.errors, name), hlokiln.Error) for name in ERRORS.split())
    artifact = emitters.compile("ENTRY e { ROOT x = f32[] parameter(0) }")
    members = {name for name in dir(artifact) if not name.startswith("_")}
    assert members == {"key", "load", "manifest", "save", "signature", "signer", "target", "text", "verify"}
    assert callable(hlokiln.jit(**dict.fromkeys(JIT_SETTINGS.split())))


def surface(command, path=""):
    words = []
    for parameter in command.params:
        for flag in parameter.opts + parameter.secondary_opts:
            variable = f"HLOKILN_{flag.lstrip('-').replace('-', '_').upper()}"
            words.append(f"${flag}" if parameter.envvar == variable else flag)
    yield path, words
    if isinstance(command, click.Group):
        for name, inner in command.commands.items():
            yield from surface(inner, f"{path} {name}".strip())


def test_commands_and_flags():
    assert dict(surface(main)) == {path: words.split() for path, words in COMMANDS.items()}
