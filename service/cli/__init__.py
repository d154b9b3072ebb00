"""The `hlokiln` command. Each subcommand imports its heavy dependencies only when it runs, for a quick start."""

from typing import Any

import click

from hlokiln.errors import Error
from service.cli import artifacts, keys, nodes, tokens, warm

# click leaves the lines of a paragraph alone if it begins with \b.
_FIRST_STEPS = """\b
Example: start a service, and compile a module from another terminal.
  hlokiln serve
  hlokiln compile examples/softmax.hlo

Each command has its own --help."""


class _Commands(click.Group):
    """A command group that reports an error that the user can fix as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits quietly when a reader such as `head` closes the pipe.
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(f"out of memory. {error}") from error


@click.group(
    cls=_Commands,
    commands=[
        artifacts.compile_module,
        artifacts.export,
        artifacts.inspect,
        artifacts.run,
        keys.key,
        nodes.serve,
        nodes.worker,
        tokens.token,
        warm.warm,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog=_FIRST_STEPS,
)
@click.version_option(package_name="hlokiln")
def main() -> None:
    """Compile XLA HLO modules to native code, and share the results through a cache."""
