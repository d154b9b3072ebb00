"""Checks an installed copy end to end: serve, compile, hit the cache, run the artifact, and open the dashboard."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np

import hlokiln

MODULE = Path(__file__).resolve().parents[1] / "examples" / "softmax.hlo"


def check(url: str) -> None:
    client = hlokiln.Client(url, timeout=120)
    first, second = client.compile(MODULE), client.compile("// The same module.\n" + MODULE.read_text())
    assert (first.cache, second.cache) == ("miss", "hit")
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    (result,) = second.load()(x)
    np.testing.assert_allclose(result, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-5)
    # The dashboard's templates, scripts and examples are data files, which a package can leave out.
    for page, words in [
        ("", "softmax"),
        ("/playground?example=axpy", "ENTRY"),
        ("/static/vendor/uPlot.min.css", "uplot"),
    ]:
        with urllib.request.urlopen(f"{url}/admin{page}") as reply:
            assert words in reply.read().decode()


def main() -> None:
    assert Path(hlokiln.__file__).is_relative_to(sys.prefix), "this is the checkout, not an installed copy"
    assert importlib.util.find_spec("jax") is None, "JAX should be only an extra"
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.executable).with_name("hlokiln")), "serve", "--port", "0", "--data-dir", folder]
        # A user's own modules may have the names of our packages.
        for name in ("emitters.py", "service.py"):
            Path(folder, name).write_text("raise SystemExit('a module of the user was imported')")
        variables = os.environ | {"PYTHONPATH": folder}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=folder, env=variables) as server:
            assert server.stderr
            try:
                for line in server.stderr:
                    print(line, end="")
                    if listening := re.search(r"running on (http://\S+)", line):
                        check(listening[1])
                        break
                else:
                    sys.exit("the service did not start")
            finally:
                server.terminate()
                print(server.stderr.read(), end="")
    assert server.returncode == 0


if __name__ == "__main__":
    main()
