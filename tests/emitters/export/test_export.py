"""Exports models, links them into C programs with the system's toolchain, and runs those programs."""

import functools
import platform
import shutil
import subprocess

import numpy as np
import pytest
import scipy.special
from click.testing import CliRunner

import emitters
import hlokiln
from emitters.export.object_file import export
from hlokiln.errors import ArtifactError
from hlokiln.format import targets
from hlokiln.format.container import pack, unpack
from service.cli import main
from tests.hlokiln.format.test_released_formats import FORMAT_1
from tests.service.harness import ROOT, environment

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C and C++ compiler")

WEIGHTS = np.random.default_rng(0).integers(-8, 8, (64, 256)) / 16
X = np.random.default_rng(1).normal(size=(256, 64)).astype(np.float32)

# This module is large enough to use the pool, the arena, the scratch, the constants and a micro-kernel.
LAYER = f"""ENTRY e {{
  x = f32[256,64] parameter(0)
  w = f32[64,256] constant({str(WEIGHTS.tolist()).replace("[", "{").replace("]", "}")})
  y = f32[256,256] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  t = f32[256,256] tanh(y)
  ROOT r = f32[256,64] dot(t, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
}}"""
GRAM = """ENTRY e {
  x = f32[256,64] parameter(0)
  ROOT y = f32[256,256] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
}"""
EMPTY = "ENTRY e { ROOT t = () tuple() }"
NOISY = """HloModule noisy, input_output_alias={ {1}: (0, {}, may-alias) }
ENTRY e {
  x = f32[256,64] parameter(0)
  low = f32[] constant(0)
  high = f32[] constant(1)
  noise = f32[2,3]{0,1} rng(low, high), distribution=rng_uniform
  twice = f32[256,64] add(x, x)
  ROOT r = (f32[2,3]{0,1}, f32[256,64]) tuple(noise, twice)
}"""

PRELUDE = """
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
static float x[256 * 64];
const void *parameters[] = {x};
#define READ() assert(fread(x, sizeof x, 1, stdin) == 1)
#define WRITE(array) fwrite(array, sizeof array, 1, stdout)

int threads(void) {
  int count = -2;
  for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
  return count;
}
"""
TWO_MODELS = """
#include "layer.h"
#include "gram.h"
static char first[layer_RESULT_0_BYTES], second[gram_RESULT_0_BYTES];

static void *again(void *unused) {
  char mine[layer_RESULT_0_BYTES] __attribute__((aligned(4)));
  for (int i = 0; i < 10; i++)
    assert(layer_run(parameters, (void *[]){mine}) == HLOKILN_OK && !memcmp(mine, first, sizeof mine));
  return unused;
}

int main(void) {
  READ();
  assert(layer_run(parameters, (void *[]){first}) == HLOKILN_OK);
  assert(gram_run(parameters, (void *[]){second}) == HLOKILN_OK);
  assert(threads() == 3);

  pthread_t callers[3];
  for (int i = 0; i < 3; i++) pthread_create(&callers[i], NULL, again, NULL);
  int status = 1;
  if (!fork()) {
    again(NULL);
    _exit(threads() != 3);
  }
  wait(&status);
  for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
  WRITE(first), WRITE(second);
  return status;
}
"""
ONE_MODEL = """
#include "gram.h"
int main(void) {
  static float y[256 * 256];
  READ();
  int status = gram_run(parameters, (void *[]){y});
  WRITE(y);
  return status;
}
"""


compiled = functools.cache(emitters.compile)


def repacked(artifact, manifest=None, **sections):
    """Return `artifact` without its listings, and with the given manifest entries and sections replaced."""
    kept = {name: bytes(data) for name, data in unpack(bytes(artifact))[1].items() if not name.endswith(".zst")}
    return hlokiln.Artifact(pack(artifact.manifest | (manifest or {}), kept | sections, {}))


def write(folder, artifact, name):
    exported = export(artifact, name)
    (folder / f"{name}.h").write_text(exported.header)
    (folder / f"{name}.o").write_bytes(exported.object_file)
    return artifact


def build(folder, source, compiler="cc", *extra_flags):
    """Link a program with libc, libm and pthreads alone, so that a need for any other library is an error."""
    (folder / "main.c").write_text(PRELUDE + source)
    flags = ["-std=c99", "-Wall", "-Werror", "-Wl,--fatal-warnings", "-nodefaultlibs", "-lm", "-lpthread", "-lc"]
    subprocess.run([compiler, "main.c", *folder.glob("*.o"), *extra_flags, *flags], cwd=folder, check=True)


def run(folder, *emulator, status=0, **variables):
    command = [*emulator, folder / "a.out"]
    done = subprocess.run(command, input=X.tobytes(), capture_output=True, env=environment(**variables), timeout=60)
    assert done.returncode == status, done.stderr
    return done.stdout


def test_two_models_share_one_pool_across_calling_threads_and_a_fork(tmp_path):
    layer, gram = write(tmp_path, compiled(LAYER), "layer"), write(tmp_path, compiled(GRAM), "gram")
    build(tmp_path, TWO_MODELS)
    output = run(tmp_path, HLOKILN_THREADS="3")
    assert output == layer.load()(X)[0].tobytes() + gram.load()(X)[0].tobytes()
    np.testing.assert_allclose(np.frombuffer(output, "f", X.size), (np.tanh(X @ WEIGHTS) @ WEIGHTS.T).flat, atol=1e-4)


def test_seeds_layouts_and_updates_in_place(tmp_path):
    noise, _ = write(tmp_path, compiled(NOISY), "noisy").load()(X, seed=7)
    source = """
    #include "noisy.h"
    int main(void) {
      static float noise[6], twice[256 * 64];
      READ();
      noisy_run(parameters, (void *[]){noise, twice}, 8);
      WRITE(x), WRITE(twice);
      noisy_run(parameters, (void *[]){noise, x}, 7);
      WRITE(x), WRITE(noise);
    }"""
    build(tmp_path, source)
    assert run(tmp_path, HLOKILN_THREADS="nonsense") == np.stack([X, 2 * X, 2 * X]).tobytes() + noise.T.tobytes()
    header = (tmp_path / "noisy.h").read_text()
    assert "noisy_RESULT_0_BYTES 24 /* f32[2,3]; its axes from major to minor are [1, 0] */\n" in header
    assert "noisy_RESULT_1_BYTES 65536 /* f32[256,64]; may be parameter 0 itself, which is then updated" in header


def test_an_artifact_with_another_runtime_and_no_listings_exports_and_gets_a_pool_of_its_own(tmp_path):
    layer = write(tmp_path, compiled(LAYER), "layer")
    runtime = bytes(unpack(bytes(layer))[1]["runtime"])
    gram = write(tmp_path, repacked(compiled(GRAM), runtime=runtime + b"\0"), "gram")
    build(tmp_path, TWO_MODELS.replace("assert(threads() == 3)", "assert(threads() == 5)"))
    assert run(tmp_path, HLOKILN_THREADS="3") == layer.load()(X)[0].tobytes() + gram.load()(X)[0].tobytes()


@pytest.mark.skipif(bool(targets.why_not_runnable("x86-64-v2")), reason="the file holds x86 code")
def test_the_released_artifact_exports_and_runs(tmp_path):
    write(tmp_path, hlokiln.Artifact(FORMAT_1.read_bytes()), "old")
    source = """
    #include "old.h"
    int main(void) {
      static int state[5] = {0, 1, 2, 3, 4};
      static float y[96 * 96];
      READ();
      for (int i = 0; i < 96 * 70; i++) x[i] /= 8;
      assert(old_run((const void *[]){state, x}, (void *[]){state, y}) == HLOKILN_OK);
      WRITE(state), WRITE(y);
    }"""
    build(tmp_path, source)
    output, x = run(tmp_path), X.ravel()[: 96 * 70].reshape(96, 70) / 8
    assert np.frombuffer(output, np.int32, 5).tolist() == [1, 2, 3, 4, 5]
    expected = scipy.special.softmax(x @ x.T * np.arange(96) / 96, -1)
    np.testing.assert_allclose(np.frombuffer(output, "f", offset=20), expected.flat, rtol=1e-5)


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs an aarch64 cross compiler and qemu-user",
)
def test_an_aarch64_model_links_and_runs(tmp_path):
    write(tmp_path, compiled(LAYER, "aarch64"), "layer")
    build(tmp_path, ONE_MODEL.replace("gram", "layer"), "aarch64-linux-gnu-gcc")
    output = run(tmp_path, "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", HLOKILN_THREADS="2")
    np.testing.assert_allclose(np.frombuffer(output, "f", X.size), (np.tanh(X @ WEIGHTS) @ WEIGHTS.T).flat, atol=1e-4)


def test_models_in_two_shared_libraries_share_one_pool(tmp_path):
    for name, module in ("layer", LAYER), ("gram", GRAM):
        write(tmp_path, compiled(module), name)
        command = ["cc", "-shared", "-Wl,--fatal-warnings,-z,text", f"{name}.o", "-pthread", "-o", f"{name}.so"]
        subprocess.run(command, cwd=tmp_path, check=True)
        (tmp_path / f"{name}.o").unlink()
    build(tmp_path, TWO_MODELS, "cc", *tmp_path.glob("*.so"))
    expected = b"".join(compiled(module).load()(X)[0].tobytes() for module in (LAYER, GRAM))
    assert run(tmp_path, HLOKILN_THREADS="3") == expected


def test_the_pool_is_sized_by_the_affinity_mask_and_the_quota(tmp_path):
    """The program replaces two functions of libc, so that the loader sees 3 cores and the quota file that we choose."""
    write(tmp_path, compiled(GRAM), "gram")
    source = """
    #include <sched.h>
    #include <stdlib.h>
    #include "gram.h"
    int sched_getaffinity(pid_t process, size_t size, cpu_set_t *mask) {
      CPU_SET(0, mask), CPU_SET(70, mask), CPU_SET(1000, mask);
      return 0;
    }
    FILE *fopen(const char *path, const char *mode) {
      char *quota = getenv("QUOTA");
      assert(!strcmp(path, "/sys/fs/cgroup/cpu.max"));
      return quota ? fmemopen(quota, strlen(quota), "r") : NULL;
    }
    int main(void) {
      static float y[256 * 256];
      assert(gram_run(parameters, (void *[]){y}) == HLOKILN_OK);
      return threads();
    }"""
    build(tmp_path, source)
    for setting in ("", "0", "1025"):
        run(tmp_path, status=3, HLOKILN_THREADS=setting)
    for quota, threads in ("max 100000", 3), ("100000 100000", 1), ("100001 100000", 2), ("900 100", 3), ("5 0", 3):
        run(tmp_path, status=threads, HLOKILN_THREADS="", QUOTA=quota + "\n")


def test_too_much_working_memory_gets_an_error_code(tmp_path):
    write(tmp_path, repacked(compiled(GRAM), {"arena_bytes": 1 << 60}), "gram")
    build(tmp_path, ONE_MODEL)
    run(tmp_path, status=1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="links x86-64 programs")
@pytest.mark.parametrize(
    ("target", "too_old", "enough"),
    [
        ("x86-64-v2", "core2duo", "Nehalem"),
        ("x86-64-v3", "IvyBridge", "Haswell"),
        ("x86-64-v4", "Haswell", None),
        ("x86-64-zen4", "EPYC", None),
    ],
)
def test_an_older_cpu_gets_an_error_code(tmp_path, target, too_old, enough):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user")
    write(tmp_path, compiled(GRAM, target), "gram")
    build(tmp_path, ONE_MODEL)
    run(tmp_path, "qemu-x86_64", "-cpu", too_old, status=2)
    if enough:
        output = run(tmp_path, "qemu-x86_64", "-cpu", enough)
        np.testing.assert_allclose(np.frombuffer(output, "f"), (X @ X.T).flat, atol=1e-4)


@pytest.mark.parametrize("target", targets.CPU_FEATURES)
def test_only_the_function_and_the_pool_are_visible(tmp_path, target):
    write(tmp_path, compiled(GRAM, target), "gram")
    table = subprocess.run(["readelf", "-sW", tmp_path / "gram.o"], capture_output=True, text=True, check=True).stdout
    rows = [row for row in map(str.split, table.splitlines()) if row[4:5] in (["GLOBAL"], ["WEAK"])]
    assert [row[7] for row in rows if row[4] == "GLOBAL" and row[6] != "UND"] == ["gram_run"]
    assert all(row[7].startswith("hlokiln_runtime_") for row in rows if row[4] == "WEAK")
    assert not [row[7] for row in rows if row[7].startswith("_")], "a compiler's support library is needed"


@pytest.mark.parametrize(
    ("name", "identifier"),
    [("my-model.v2", "my_model_v2"), ("3d", "model_3d"), ("../ü*/\n", "model"), ('_a") {', "a"), ("int", "int")],
)
def test_any_name_gives_a_header_that_c_and_cpp_accept(tmp_path, name, identifier):
    exported = export(compiled(EMPTY), name)
    assert exported.name == identifier
    (tmp_path / "model.h").write_text(exported.header)
    for language in ("c", "c++"):
        subprocess.run(["cc", "-x", language, "-fsyntax-only", "-pedantic-errors", tmp_path / "model.h"], check=True)


def test_a_gpu_artifact_is_refused():
    with pytest.raises(ArtifactError, match=r"only a CPU artifact.*sm_80"):
        export(emitters.compile(EMPTY, "sm_80"), "empty")


def test_code_that_is_not_elf_is_refused():
    with pytest.raises(ArtifactError, match="not a 64-bit, little-endian ELF object"):
        export(repacked(compiled(GRAM), program=b"MZ"), "gram")


def test_the_example_from_the_command_line(server, tmp_path):
    key = server.client.compile(ROOT / "examples/softmax.hlo").key
    arguments = ["export", key, "--name", "softmax", "-o", str(tmp_path / "new"), "--url", server.url]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    subprocess.run(["cc", ROOT / "examples/softmax.c", "-Inew", "new/softmax.o", "-pthread"], cwd=tmp_path, check=True)
    expected = np.exp(np.arange(64) / 8) / np.exp(np.arange(64) / 8).sum()
    np.testing.assert_allclose([float(word) for word in run(tmp_path).split()], expected, rtol=1e-5)
