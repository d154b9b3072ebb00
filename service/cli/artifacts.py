"""`hlokiln compile`, `run`, `inspect` and `export`."""

from pathlib import Path
from typing import Any

import click
import orjson

from hlokiln import Artifact
from hlokiln.errors import ArtifactError
from hlokiln.format.targets import TARGETS
from service.cli.options import (
    client,
    contraction_option,
    contraction_setting,
    precision_setting,
    setting,
    transport,
    url_setting,
)
from service.common.naming import PARTS, array_type, is_key

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(
    "compile",
    short_help="Compile a module, and save the artifact.",
    epilog="Example: hlokiln compile examples/softmax.hlo -o softmax.kiln",
)
@click.argument("module", type=_FILE)
@click.option("-o", "--output", type=_NEW_FILE, help="Where to save the artifact.  [default: MODULE's stem + .kiln]")
@setting("--target", default="host", help=f"The target: host, {', '.join(TARGETS)}.")
@precision_setting
@contraction_setting
@url_setting
def compile_module(
    module: Path, output: Path | None, target: str, allow_excess_precision: bool, allow_contraction: bool, url: str
) -> None:
    """Compile MODULE, and save the artifact.

    MODULE is a file of HLO (text, or an HloModuleProto as JSON or binary) or of StableHLO (text, bytecode, or a
    serialised jax.export).
    """
    options = {"allow_excess_precision": allow_excess_precision, **contraction_option(allow_contraction)}
    artifact = client(url).compile(module, target, options)
    output = output or Path(f"{module.stem}.kiln")
    artifact.save(output)
    click.echo(f"{output}: {artifact.target}, cache {artifact.cache}, key {artifact.key}")
    for reason in artifact.why:
        click.echo(f"  {reason}", err=True)


@click.command(
    short_help="Run an artifact on .npy files.", epilog="Example: hlokiln run softmax.kiln x.npy -o results.npz"
)
@click.argument("artifact")
@click.argument("inputs", nargs=-1, type=_FILE)
@click.option("-o", "--output", type=_NEW_FILE, help="Save the results as an .npz file instead of printing them.")
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="Make the module's random numbers repeatable.")
@url_setting
def run(artifact: str, inputs: tuple[Path, ...], output: Path | None, seed: int | None, url: str) -> None:
    """Run ARTIFACT, a file or a key, on INPUTS: one .npy file for each parameter."""
    from service.cli import array_files

    found = _artifact(artifact, url)
    parameters = found.signature["parameters"]
    if len(inputs) != len(parameters):
        raise click.UsageError(f"the module takes ({_types(parameters)}), but got {len(inputs)} .npy files")
    try:
        values = [array_files.load(path, parameter) for path, parameter in zip(inputs, parameters)]
        results = found.load()(*values, seed=seed)
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    if output:
        array_files.save(output, results)
        return
    for described, result in zip(found.signature["results"], results):
        click.echo(f"{array_type(described)}\n{result}")


@click.command(
    short_help="Describe an artifact, or print its listings.", epilog="Example: hlokiln inspect softmax.kiln --part asm"
)
@click.argument("artifact")
@click.option("--part", type=click.Choice(PARTS), help="Print this part instead of the summary.")
@url_setting
def inspect(artifact: str, part: str | None, url: str) -> None:
    """Describe ARTIFACT, a file or a key."""
    found = _artifact(artifact, url)
    if part is None:
        rows = [("key", found.key), ("target", found.target), ("size", f"{len(bytes(found))} bytes")]
        rows += [("signer", found.signer)] if found.signer else []
        rows += [(side, _types(arrays)) for side, arrays in found.signature.items()]
        if _is_download(artifact):
            record = transport(url).request("GET", f"/entries/{found.key}").json()
            rows += [("why", reason) for reason in record["why"]]
        for name, value in rows:
            click.echo(f"{name:12}{value}")
    elif part == "manifest":
        click.echo(orjson.dumps(found.manifest, option=orjson.OPT_INDENT_2))
    elif part == "asm":
        from emitters.pipeline import assembly

        click.echo(assembly(found))
    else:
        click.echo(found.text(part))


@click.command(
    short_help="Write an artifact as an object file and a C header.",
    epilog="Example: hlokiln export softmax.kiln --name softmax -o build",
)
@click.argument("artifact")
@click.option("--name", help="The prefix of the file names and the C symbols.  [default: ARTIFACT's stem]")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The folder to write the files to.",
)
@url_setting
def export(artifact: str, name: str | None, output: Path, url: str) -> None:
    """Write ARTIFACT, a file or a key, as an object file and a C header that need only libc, libm and pthreads."""
    from emitters.export.object_file import export as export_artifact

    found = _artifact(artifact, url)
    found.verify()
    exported = export_artifact(found, name or ("model" if is_key(artifact) else Path(artifact).stem))
    output.mkdir(parents=True, exist_ok=True)
    stem = output / exported.name
    stem.with_suffix(".o").write_bytes(exported.object_file)
    stem.with_suffix(".h").write_text(exported.header)
    click.echo(f"{stem}.o and {stem}.h: call {exported.name}_run")


def _is_download(file_or_key: str) -> bool:
    return is_key(file_or_key) and not Path(file_or_key).exists()


def _artifact(file_or_key: str, url: str) -> Artifact:
    if _is_download(file_or_key):
        return client(url).fetch(file_or_key)
    try:
        return Artifact(Path(file_or_key).read_bytes())
    except FileNotFoundError:
        raise click.ClickException(f"{file_or_key} is neither a file nor a key, which has 64 hex digits") from None
    except ArtifactError as error:
        raise click.ClickException(f"{file_or_key}: {error}; `hlokiln compile` makes one from a module") from error


def _types(arrays: list[dict[str, Any]]) -> str:
    return ", ".join(map(array_type, arrays))
