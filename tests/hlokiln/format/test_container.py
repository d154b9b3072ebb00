"""Opening an artifact tells a damaged file from one that a later release wrote."""

import pytest
from click.testing import CliRunner

import emitters
import hlokiln
from hlokiln.errors import ArtifactError, NewerArtifact
from hlokiln.format.container import FORMAT_VERSION, pack, unpack
from service.cli import main
from tests.hlokiln.support import with_format_version


@pytest.fixture(scope="module")
def data():
    return bytes(emitters.compile("ENTRY e { x = f32[4] parameter(0)  ROOT y = f32[4] add(x, x) }"))


def for_an_unknown_target(data):
    manifest, sections = unpack(data)
    return pack(manifest | {"target": "x86-64-v9"}, sections, {})


def of_the_next_format(data):
    return with_format_version(data, FORMAT_VERSION + 1)


def test_any_damage_is_caught_and_is_not_taken_for_a_later_release(data):
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 97)]
    for damaged in [*flipped, data[:-1], data + b"\0", data[:20], b"", with_format_version(data, 0)]:
        with pytest.raises(ArtifactError) as caught:
            hlokiln.load(damaged)
        assert not isinstance(caught.value, NewerArtifact)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(for_an_unknown_target, "the target 'x86-64-v9'"), (of_the_next_format, f"format version {FORMAT_VERSION + 1}")],
)
def test_an_artifact_of_a_later_release_is_refused_everywhere(data, change, cause, tmp_path, monkeypatch):
    for opening in (hlokiln.Artifact, hlokiln.load):
        with pytest.raises(NewerArtifact, match=f"{cause}.*upgrade hlokiln"):
            opening(change(data))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.kiln").write_bytes(change(data))
    for words in ("inspect", "inspect --part asm", "export --name model -o out", "run"):
        result = CliRunner().invoke(main, f"{words} new.kiln", catch_exceptions=False)
        assert (result.exit_code, cause in result.output) == (1, True), result.output


def test_an_artifact_does_not_change_with_the_buffer_that_it_came_from(data):
    buffer = bytearray(data)
    artifacts = [hlokiln.Artifact(buffer), hlokiln.Artifact(memoryview(buffer))]
    buffer[:] = bytes(len(buffer))
    assert [bytes(artifact) for artifact in artifacts] == [data] * 2
