"""The options that several commands share, and the connection to the service that `--url` names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import platformdirs

from hlokiln import Client
from hlokiln.client.transport import DEFAULT_URL, Transport

Command = TypeVar("Command", bound=Callable[..., Any])


def setting(flag: str, **attributes: Any) -> Callable[[Command], Command]:
    """Return a click option that can also be set by an HLOKILN_* environment variable."""
    variable = "HLOKILN_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, **{"show_default": True, **attributes})


def url_setting(command: Command) -> Command:
    return setting("--url", default=DEFAULT_URL, help="The URL of the service.")(command)


def signing_key_setting(command: Command) -> Command:
    meaning = "The file of the private key to sign with. `hlokiln key create` makes one."
    return setting("--signing-key", type=click.Path(dir_okay=False, path_type=Path), help=meaning)(command)


def precision_setting(command: Command) -> Command:
    meaning = "Let f16 and bf16 values keep f32 precision inside a kernel."
    return setting("--allow-excess-precision", is_flag=True, help=meaning)(command)


def contraction_setting(command: Command) -> Command:
    meaning = "Let a multiply and an add in f32 or f64 round once, as one fused multiply-add."
    return setting("--allow-contraction/--no-allow-contraction", default=True, help=meaning)(command)


def contraction_option(allow_contraction: bool) -> dict[str, bool]:
    """Return the option to send. The default is left out, because a service from before the option refuses it."""
    return {} if allow_contraction else {"allow_contraction": False}


def file_settings(command: Command) -> Command:
    """Add the options `--tokens-file` and `--data-dir` to a command."""
    command = setting(
        "--tokens-file",
        default=lambda: click.get_current_context().params["data_dir"] / "tokens.json",
        show_default="tokens.json in the data folder",
        type=click.Path(dir_okay=False, path_type=Path),
        help="The file of token hashes. Once it exists, every caller needs a token.",
    )(command)
    return setting(
        "--data-dir",
        default=lambda: platformdirs.user_cache_path("hlokiln"),
        show_default="hlokiln in the user's cache folder",
        type=click.Path(file_okay=False, path_type=Path),
        is_eager=True,
        help="The folder for the SQLite cache and the tokens file.",
    )(command)


@contextmanager
def _bad_settings_as_usage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error)) from error


@_bad_settings_as_usage()
def client(url: str) -> Client:
    return Client(url)


@_bad_settings_as_usage()
def transport(url: str) -> Transport:
    """Return a raw connection, for the routes that `Client` has no methods for."""
    return Transport(url)
