"""Runs aarch64 artifacts under qemu-user, on three threads.

As a program it runs every Nth conformance case: `python -m tests.emitters.cpu.aarch64 ../shared/conformance N`.
"""

import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import emitters
from hlokiln.format import abi
from hlokiln.format.container import unpack
from hlokiln.format.dtypes import DTYPES

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
IS_AVAILABLE = bool(shutil.which(COMPILER) and shutil.which(EMULATOR))
THREADS = 3


def run_under_qemu(module, *arguments):
    """Compile `module` for aarch64, link it with `aarch64_main.c`, run it on `arguments` and return its results."""
    manifest, sections = unpack(bytes(emitters.compile(module, "aarch64")))
    inputs = [np.transpose(x, at["major_to_minor"]).tobytes() for x, at in zip(arguments, manifest["parameters"])]
    stored = [
        np.empty([at["shape"][axis] for axis in at["major_to_minor"]], DTYPES[at["dtype"]])
        for at in manifest["results"]
    ]
    outputs = [x.tobytes() for x in stored]
    for alias in manifest["aliases"]:
        outputs[alias["result"]] = inputs[alias["parameter"]]
    scratch = manifest["scratch_bytes_per_thread"]
    # Each item is what one word of the frame points to, in the order of `abi.Frame` from POOL on.
    words = [
        struct.pack("q", THREADS).ljust(abi.pool_size(THREADS), b"\0"),
        bytes(scratch * THREADS),
        struct.pack("q", scratch),
        bytes(manifest["arena_bytes"]),
        bytes(sections["constants"]),
        *inputs,
        *[bytes(8)] * manifest["takes_seed"],
        *outputs,
    ]
    with tempfile.TemporaryDirectory() as folder:
        objects = [name for name in sections if name.startswith(("program", "runtime"))]
        paths = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, name in zip(paths, objects):
            path.write_bytes(sections[name])
        program = Path(folder, "program")
        subprocess.run(
            [COMPILER, "-static", Path(__file__).with_name("aarch64_main.c"), *paths, "-o", program], check=True
        )
        request = b"".join(struct.pack("q", len(word)) + word for word in words)
        reply = subprocess.run([EMULATOR, program], input=request, capture_output=True, check=True).stdout
    # The reply repeats every word's bytes, and the results are its last.
    results, end = [], len(reply)
    for array, at in zip(stored[::-1], manifest["results"][::-1]):
        end -= array.nbytes
        result = np.frombuffer(reply[end : end + array.nbytes], array.dtype).reshape(array.shape)
        results.insert(0, result.transpose(np.argsort(at["major_to_minor"]).astype(int)))
    return results


def main(folder, every):
    sys.path.insert(0, folder)
    import cases

    skipped = {
        line.split()[0] for line in (Path(__file__).parents[2] / "conformance-skips.txt").read_text().splitlines()
    }
    found = [case for file in sorted(Path(folder).glob("*.xz")) for case in cases.read(file)]
    chosen, failed = [case for case in found[:: int(every)] if case["name"] not in skipped], 0
    for case in chosen:
        if why := cases.mismatch(run_under_qemu(case["text"], *map(cases.unpack, case["inputs"])), case):
            failed += 1
            print(f"FAIL {case['name']}: {why}")
    print(f"{len(chosen) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
