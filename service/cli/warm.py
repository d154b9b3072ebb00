"""`hlokiln warm`."""

import sys
from pathlib import Path

import click

from hlokiln.format.targets import TARGETS
from service.cli.options import (
    contraction_option,
    contraction_setting,
    precision_setting,
    setting,
    transport,
    url_setting,
)

_ONLY_WRAPPERS = " To warm a program that runs under hlokiln, set JAX_DUMP_IR_TO or HLOKILN_RECORD instead."


@click.command(
    short_help="Compile modules into the cache before they are needed.",
    epilog="Example: hlokiln warm models/ --target x86-64-v3 --target aarch64",
)
@click.argument("paths", nargs=-1, required=True)
@setting(
    "--target",
    multiple=True,
    type=click.Choice(["host", *TARGETS]),
    help="A target to compile for. May be repeated.  [default: the manifest's targets, or host]",
)
@precision_setting
@contraction_setting
@click.option("--pin", metavar="LABEL", help="Pin the artifacts against eviction. Needs an admin token.")
@click.option("--check", is_flag=True, help="Compile nothing, and only report what is not cached.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also save a JUnit report.")
@url_setting
def warm(
    paths: tuple[str, ...],
    target: tuple[str, ...],
    allow_excess_precision: bool,
    allow_contraction: bool,
    pin: str | None,
    check: bool,
    as_json: bool,
    junit: Path | None,
    url: str,
) -> None:
    """Compile the modules in PATHS that are not cached yet.

    A path may be a file, a folder, a glob, a *.warm.json manifest or a folder that JAX or XLA has dumped to.
    """
    from service.cli.warming import dumps, reports, sources, warmer

    if pin is not None and check:
        raise click.UsageError("--check changes nothing, so it cannot --pin")
    precision = {"allow_excess_precision": True} if allow_excess_precision else {}
    items = sources.find(paths, target, precision | contraction_option(allow_contraction))
    if wrappers := set(filter(dumps.is_wrapper, {each.path for each in items})):
        items = [each for each in items if each.path not in wrappers]
        advice = "" if items else _ONLY_WRAPPERS
        click.echo(f"Skipped {len(wrappers)} of XLA's dumps, which only call hlokiln's code.{advice}", err=True)
    arriving = warmer.warm(transport(url), items, pin, check)
    with click.progressbar(arriving, len(items), show_pos=True, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        found = {result.item: result for result in bar}
    results = [found[each] for each in items]
    click.echo(reports.as_json(results) if as_json else reports.table(results))
    if junit:
        reports.save_junit(junit, results)
    sys.exit(int(any(result.state in reports.BAD_STATES for result in results)))
