"""Times the dashboard's pages on a small cache and on a large one. Run it with `python -m benchmarks.dashboard`."""

import asyncio
import random
import statistics
import time

import click
import orjson

from benchmarks.load import module, new_fleet
from hlokiln.names import EAGER_OPERATIONS
from service.cache.stores.base import Changes, StoredEntry
from service.cache.stores.redis import RedisStore
from service.cache.stores.sqlite import SqliteStore
from service.observe.journal import CompileNote

SMALL = 100
PAGES = {
    "overview": "",
    "by last use": "/artifacts",
    "by name, last page": "/artifacts?sort=name&page=1000000",
    "by hits, middle page": "/artifacts?sort=hits&page=1000",
    "one target, by size": "/artifacts?target=sm_90&sort=size",
    "search, few matches": "/artifacts?search=_12345",
    "search, all match": "/artifacts?search=jit&sort=size",
    "search, middle page": "/artifacts?search=jit&sort=name&page=1000",
    "search by key": "/artifacts?search=abcdef",
    "recompiles": "/recompiles",
}


async def add_entries(store, record, count, eager_share):
    """Add made-up entries. Each has a real record under another name, and filler for the artifact, which lists skip."""
    rng = random.Random(count)
    for start in range(0, count, 500):
        changes = Changes()
        for _ in range(min(500, count - start)):
            key, name = rng.randbytes(32).hex(), f"jit_step_{rng.randrange(50_000)}"
            name = EAGER_OPERATIONS if rng.random() < eager_share else name
            fields = {"name": name, "target": rng.choice(["x86-64-v3", "x86-64-v4", "sm_90"])}
            changes.entries[key] = StoredEntry(orjson.dumps(record | fields), bytes(rng.randrange(1, 200)))
            changes.uses[key] = rng.randrange(1, 1000)
            changes.notes.append(("compiles", CompileNote(key=key, seconds=0.1, why=[], **fields).model_dump_json()))
        await store.write(changes)
    await store.close()


def median_milliseconds(server, path):
    """Return the median time of nine requests for a page."""
    times = []
    for _ in range(9):
        started = time.perf_counter()
        assert server.get(f"/admin{path}").status == 200
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


@click.command()
@click.option("--entries", default=100_000, type=click.IntRange(SMALL + 1))
@click.option("--eager-share", default=0.0, help="The share of the entries that are eager operations.")
def main(entries, eager_share):
    for embedded in (True, False):
        with new_fleet() as fleet:
            server, rounds = fleet.api("--workers=1", embedded=embedded), []
            record = server.get(f"/entries/{server.compile(module(0))['key']}").json()
            for count in (SMALL, entries - SMALL):
                store = SqliteStore(server.data_dir) if embedded else RedisStore(fleet.redis.url)
                asyncio.run(add_entries(store, record, count, eager_share))
                rounds.append([median_milliseconds(server, path) for path in PAGES.values()])
            print(f"{'SQLite' if embedded else 'Redis':22}{SMALL:>9,}{entries:>9,}   ratio")
            for title, small, large in zip(PAGES, *rounds):
                print(f"  {title:20}{small:6.1f} ms{large:6.1f} ms{large / small:8.1f}")


if __name__ == "__main__":
    main()
