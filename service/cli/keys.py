"""`hlokiln key`: makes signing keys, and signs what a store already holds."""

import asyncio
import logging
from pathlib import Path

import click

from service.cli.options import file_settings, setting, signing_key_setting

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group(epilog="Example: hlokiln key create signing.key")
def key() -> None:
    """Manage the keys that sign artifacts."""


@key.command(epilog="Example: export HLOKILN_TRUSTED_KEYS=$(hlokiln key create signing.key)")
@click.argument("file", type=_FILE)
def create(file: Path) -> None:
    """Write a new private key to FILE, and print its public key."""
    from service.common import keys

    click.echo(keys.public_key(keys.create(file)))


@key.command(epilog="Example: hlokiln key show signing.key")
@click.argument("file", type=_FILE)
def show(file: Path) -> None:
    """Print the public key of the private key in FILE."""
    from service.common import keys

    click.echo(keys.public_key(keys.read(file)))


@key.command("sign-store", epilog="Example: hlokiln key sign-store --signing-key new.key --redis-url redis://localhost")
@signing_key_setting
@click.option("--adopt-unsigned", is_flag=True, help="Also sign what no trusted key has signed, and so vouch for it.")
@setting("--redis-url", help="The fleet's Redis. Without it, the store is the one in the data folder.")
@file_settings
def sign_store(
    signing_key: Path | None, adopt_unsigned: bool, redis_url: str | None, tokens_file: Path, data_dir: Path
) -> None:
    """Sign a store's entries, aliases, pins and kernels with this key, so that none has to be compiled again.

    It signs what a key in HLOKILN_TRUSTED_KEYS has signed. The service may be running meanwhile.
    """
    from service.cache import signing
    from service.common.keys import Keys

    if signing_key is None:
        raise click.UsageError("give the key to sign with as --signing-key")
    if not redis_url and not (data_dir / "cache.sqlite3").exists():
        raise click.UsageError(f"there is no cache in {data_dir}; name the store with --redis-url or --data-dir")
    keys = Keys.of_node(signing_key, compiles=False)
    logging.disable(logging.WARNING)  # The store would warn of each thing that is not signed yet.
    counts = asyncio.run(signing.sign_store(redis_url or data_dir, keys, adopt_unsigned))
    for kind in signing.KINDS:
        click.echo(f"{kind:9}" + ", ".join(f"{counts[kind, outcome]} {outcome}" for outcome in signing.OUTCOMES))
