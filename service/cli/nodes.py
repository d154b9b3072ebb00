"""`hlokiln serve` and `hlokiln worker`."""

from typing import Any

import click

from hlokiln.client.transport import DEFAULT_PORT
from hlokiln.runtime.cores import available_cores
from service.cli.options import Command, file_settings, setting, signing_key_setting
from service.common.memory import available_bytes
from service.common.settings import Settings, WorkerSettings
from service.observe import logs

_SECONDS = click.FloatRange(0.001, 86400)


def _worker_settings(command: Command) -> Command:
    """Add the options that `serve` and `worker` share."""
    options = [
        signing_key_setting,
        setting("--signed-jobs-only", is_flag=True, help="Refuse the jobs of API nodes that have no trusted key."),
        setting(
            "--workers",
            default=available_cores,
            show_default="one per core",
            type=click.IntRange(0),
            help="The number of processes that compile.",
        ),
        setting(
            "--job-seconds", default=300.0, type=_SECONDS, help="The longest that one parse or one compile may take."
        ),
        setting(
            "--job-memory-bytes",
            default=16 << 30,
            type=click.IntRange(64 << 20, 1 << 60),
            help="The most memory that one parse or one compile may use.",
        ),
        setting(
            "--kernel-cache-bytes",
            default=256 << 20,
            type=click.IntRange(0, 1 << 53),
            help="The size that the cache of single kernels is kept within. 0 turns it off.",
        ),
        setting(
            "--drain-seconds",
            default=10,
            type=click.IntRange(0),
            help="How long running work has to finish after SIGTERM.",
        ),
        setting(
            "--log-format",
            default="text",
            type=click.Choice(logs.FORMATS),
            help="Log plain text, or one JSON object per line.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(epilog="Example: hlokiln serve --port 8000 --redis-url redis://localhost:6379")
@setting("--host", default="127.0.0.1", help="The address to listen on.")
@setting(
    "--port",
    default=DEFAULT_PORT,
    type=click.IntRange(0, 65535),
    help="The port to listen on. 0 picks a free port and logs it.",
)
@setting("--allow-unauthenticated", is_flag=True, help="Serve other machines even though there are no tokens.")
@file_settings
@setting("--redis-url", help="Keep the cache and the queue in this Redis, shared with other nodes.")
@_worker_settings
@setting(
    "--parsers",
    default=lambda: min(2, available_cores()),
    show_default="2, or 1 on a single core",
    type=click.IntRange(1),
    help="The number of processes that parse modules.",
)
@setting("--max-queue", default=1024, type=click.IntRange(0), help="The most jobs that may wait in each queue.")
@setting(
    "--max-body-bytes",
    default=lambda: min(1 << 30, available_bytes() // 4),
    show_default="1 GiB, or a quarter of the memory if that is less",
    type=click.IntRange(1),
    help="The largest request body, after decompression.",
)
@setting(
    "--max-held-bytes",
    default=lambda: min(512 << 20, available_bytes() // 16),
    show_default="512 MiB, or a sixteenth of the memory if that is less",
    type=click.IntRange(1),
    help="The most bytes that unanswered requests may hold. Small and large requests each have this much.",
)
@setting("--upload-seconds", default=300.0, type=_SECONDS, help="How long a request's body may take to arrive.")
@setting(
    "--worker-wait-seconds",
    default=60.0,
    type=_SECONDS,
    help="How long a cache miss waits while the fleet has no workers.",
)
@setting(
    "--cache-bytes",
    default=10 << 30,
    type=click.IntRange(0, 1 << 53),
    help="The size that eviction keeps the cache within.",
)
@setting("--cache-ttl-seconds", type=click.FloatRange(0.001), help="Evict entries that are unused for this long.")
@setting(
    "--memory-cache-bytes",
    default=256 << 20,
    type=click.IntRange(0),
    help="The size of this node's in-memory cache of recent artifacts.",
)
def serve(**given: Any) -> None:
    """Run the HTTP API and its compile workers. With --workers 0, run only the API."""
    _prepare(given)
    from service.api import server

    server.serve(Settings(**given))


@click.command(epilog="Example: hlokiln worker --redis-url redis://localhost:6379 --workers 8")
@setting("--redis-url", required=True, help="The URL of the fleet's Redis.")
@_worker_settings
def worker(**given: Any) -> None:
    """Run compile workers for a fleet, with no API."""
    if not given["workers"]:
        raise click.BadParameter("a worker node needs at least one worker", param_hint="--workers")
    _prepare(given)
    import uvloop

    from service.compile.fleet.worker import run

    logs.configure(given["log_format"])
    uvloop.run(run(WorkerSettings(**given), given["redis_url"]))


def _prepare(given: dict[str, Any]) -> None:
    """Check the settings that depend on each other, and start the fork server."""
    if given["signed_jobs_only"] and given["workers"] and not given["signing_key"]:
        raise click.UsageError("--signed-jobs-only needs --signing-key")
    from service.compile.pool import start_fork_server

    # The entry point comes first, because it decides where `service` is found. Each worker would import it anyway,
    # since multiprocessing runs the main script again in every child.
    start_fork_server(preload=["hlokiln.__main__", "service.compile.pool", "service.compile.work"])
