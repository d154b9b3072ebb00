"""`hlokiln token`. It edits the tokens file directly, so it needs no service, and no route has to create tokens."""

from datetime import UTC, datetime
from pathlib import Path

import click

from service.cli.options import file_settings
from service.common.naming import SCOPES, Scope


@click.group(epilog="Example: hlokiln token create ci --scope compile")
def token() -> None:
    """Manage who may use the service. A running node notices a change within a second."""


@token.command(epilog="Example: export HLOKILN_TOKEN=$(hlokiln token create ci --scope compile)")
@click.argument("name")
@click.option("--scope", type=click.Choice(SCOPES), default="compile", show_default=True, help="What the token allows.")
@file_settings
def create(name: str, scope: Scope, tokens_file: Path, data_dir: Path) -> None:
    """Make a token and print it. Only its hash is kept."""
    from service.web import tokens

    click.echo(tokens.create(tokens_file, name, scope))


@token.command("list", epilog="Example: hlokiln token list")
@file_settings
def list_tokens(tokens_file: Path, data_dir: Path) -> None:
    """Print each token's scope, date and name."""
    from service.web import tokens

    for name, each in tokens.read(tokens_file).items():
        click.echo(f"{each.scope:9}{datetime.fromtimestamp(each.created, UTC):%Y-%m-%d}  {name}")


@token.command(epilog="Example: hlokiln token revoke ci")
@click.argument("name")
@file_settings
def revoke(name: str, tokens_file: Path, data_dir: Path) -> None:
    """Remove a token. The service goes on requiring a token even after the last one is removed."""
    from service.web import tokens

    tokens.revoke(tokens_file, name)
