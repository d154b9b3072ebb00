"""Assembles PTX with ptxas. Run as a program, it assembles the conformance cases for every GPU target."""

import argparse
import base64
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import emitters
from emitters.pipeline import assembly
from hlokiln.format.targets import COMPUTE_CAPABILITIES


def _ptxas():
    return shutil.which("ptxas") or next(
        file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc-cu12") if file.name == "ptxas"
    )


def assemble(artifact):
    """Assemble an artifact's PTX, and return how many bytes of registers spill. Fail if ptxas refuses it."""
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", assemble_text(assembly(artifact), artifact.target))))


def assemble_text(ptx, target):
    """Assemble PTX, and return what ptxas says of each kernel. Fail if ptxas refuses it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(ptx)
        command = [_ptxas(), f"-arch={target}", "--verbose", "--warning-as-error", "in.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the conformance folder")
    parser.add_argument("--every", type=int, default=1, help="only every Nth case")
    options = parser.parse_args()
    sys.path.insert(0, str(options.folder))
    import cases

    chosen = [case for file in sorted(options.folder.glob("*.xz")) for case in cases.read(file)][:: options.every]
    refused = 0
    for case in chosen:
        for target in COMPUTE_CAPABILITIES:
            try:
                if spilled := assemble(emitters.compile(base64.b64decode(case["proto"]), target)):
                    print(f"{case['name']} spills {spilled} bytes on {target}", flush=True)
            except AssertionError as error:
                refused += 1
                print(f"FAIL {case['name']} on {target}: {error}", flush=True)
    print(f"{len(chosen)} cases for each target, {refused} refused")
    sys.exit(1 if refused or not chosen else 0)


if __name__ == "__main__":
    main()
