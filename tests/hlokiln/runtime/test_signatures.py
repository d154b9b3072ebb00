"""With HLOKILN_TRUSTED_KEYS set, nothing is loaded that those keys have not signed, or that this user has not made."""

import tarfile
from pathlib import Path

import numpy as np
import orjson
import pytest
import zstandard

import emitters
import hlokiln
from hlokiln.client import folders
from hlokiln.embedded.disk_cache import DiskCache
from hlokiln.embedded.supplier import FrameworkModule, Supplier
from hlokiln.errors import ArtifactError, InvalidRequest
from hlokiln.format import container
from hlokiln.runtime import signatures
from service.common import keys
from tests.hlokiln.support import with_format_version

RELEASED = Path(__file__).parents[1] / "format" / "released"
RELEASED_KEY = "ed25519:i54stsgMoXijPmKXkd6m0Nk0DTybcl6likAPr9PC2OE"
TEXT = "ENTRY e { x = f32[3] parameter(0)  ROOT y = f32[3] negate(x) }"
MODULE, OTHER_MODULE = (
    FrameworkModule(text.encode(), text.encode, is_trivial=False) for text in (TEXT, TEXT.replace("negate", "abs"))
)


@pytest.fixture(scope="module")
def unsigned():
    return bytes(emitters.compile(TEXT))


@pytest.fixture
def signer(tmp_path, monkeypatch):
    """A key that is trusted, in a process that has a cache folder and a state folder of its own."""
    private = keys.create(tmp_path / "signing.key")
    monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", f" {RELEASED_KEY} , {keys.public_key(private)}\r\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return keys.Keys(private=private)


def test_a_saved_artifact_carries_its_signature_and_nothing_else_changes(unsigned, signer, tmp_path, monkeypatch):
    signed = hlokiln.Artifact(signer.signed_artifact(unsigned))
    signed.save(tmp_path / "saved.kiln")
    assert hlokiln.load(tmp_path / "saved.kiln")(np.ones(3, "f"))[0].tolist() == [-1] * 3
    assert (signed.signer, signed.manifest) == (keys.public_key(signer.private), hlokiln.Artifact(unsigned).manifest)
    assert signer.signed_artifact(bytes(signed)) == bytes(signed)
    monkeypatch.delenv("HLOKILN_TRUSTED_KEYS")
    hlokiln.load(bytes(signed))


def test_no_other_artifact_loads(unsigned, signer, tmp_path):
    signed = signer.signed_artifact(unsigned)
    encoded = container.encoded_manifest(signed)
    manifest, sections = container.unpack(unsigned)
    patched = container.pack(manifest, {**sections, "program": bytes(sections["program"])[:-1] + b"!"}, {})
    _, signature = signatures.detach(encoded)
    transplanted = signatures.attach(container.encoded_manifest(patched), signature)
    stranger = keys.Keys(private=keys.create(tmp_path / "stranger.key"))
    claiming = stranger.signed_artifact(unsigned)
    claimed = container.encoded_manifest(claiming).replace(
        keys.public_key(stranger.private).encode(), keys.public_key(signer.private).encode()
    )
    for cause, data in [
        ("not signed", unsigned),
        ("not signed", (RELEASED / "format-1.bin").read_bytes()),
        ("not in HLOKILN_TRUSTED_KEYS", claiming),
        ("fails its signature", container.with_manifest(claiming, claimed)),
        ("fails its signature", container.with_manifest(patched, transplanted)),
        ("fails its signature", container.with_manifest(signed, encoded.replace(b'"shape":[3]', b'"shape":[4]'))),
        ("fails its signature", with_format_version(signed, 2)),
        ("not signed", container.with_manifest(signed, encoded[:-1] + b',"arena_bytes":0}')),
        ("not valid", container.with_manifest(signed, b"[]")),
    ]:
        for load in (hlokiln.load, lambda data: hlokiln.Artifact(data).load()):
            with pytest.raises(ArtifactError, match=cause):
                load(data)


def test_what_this_process_compiles_needs_no_signature(signer):
    assert emitters.compile(TEXT).load()(np.ones(3, "f"))[0].tolist() == [-1] * 3


def test_a_signature_of_version_1_is_accepted(signer):
    artifact = hlokiln.Artifact((RELEASED / "signed-1.bin").read_bytes())
    artifact.verify()
    assert artifact.signer == RELEASED_KEY


@pytest.mark.parametrize("value", [",", "secret", f"{RELEASED_KEY},,{RELEASED_KEY}", RELEASED_KEY[:-1]])
def test_a_mistyped_key_never_turns_the_check_off(unsigned, monkeypatch, value):
    monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", value)
    with pytest.raises(InvalidRequest, match="is not a public key"):
        hlokiln.load(unsigned)


def test_signed_json_and_zstd_stay_readable(signer):
    document, packed = signer.signed("s", b'{"a":1}'), signer.signed("s", zstandard.compress(b"data"))
    assert orjson.loads(document)["a"] == 1
    assert zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True).read() == b"data"
    assert signatures.detach(document)[0] == b'{"a":1}'


def test_the_local_cache_is_checked(unsigned, signer, tmp_path, unanswered_url):
    client = hlokiln.Client(unanswered_url, retries=0, local_cache=tmp_path)
    request, local = folders.Request(TEXT.encode(), "aarch64", {}), folders.LocalCache(tmp_path)
    local.put(request, hlokiln.Artifact(signer.signed_artifact(unsigned)))
    assert client.compile(TEXT, "aarch64").cache == "local"
    local.put(request, hlokiln.Artifact(unsigned))
    with pytest.raises(ArtifactError, match="not signed"):
        client.compile(TEXT, "aarch64")


def test_the_disk_cache_serves_only_what_this_user_put_there(signer, tmp_path, monkeypatch):
    def supply(module):
        return Supplier(None, None).supply(module)

    folder = tmp_path / "cache" / "hlokiln" / "tagged-v1"
    (negation, _), _ = supply(MODULE), supply(OTHER_MODULE)
    DiskCache().put_attachment("wrapper", b"code")
    units = [path.stem for path in folder.glob("*.unit")]
    assert units and DiskCache().get_units(units).keys() == set(units)
    assert DiskCache().get_attachment("wrapper") == b"code"
    again, was_compiled = supply(MODULE._replace(to_hlo=None))
    assert (was_compiled, again.load()(np.ones(3, "f"))[0].tolist()) == (False, [-1] * 3)

    first, second = folder.glob("*.link")
    first.rename(folder / "spare")
    second.rename(first)
    (folder / "spare").rename(second)
    assert [DiskCache().get_by_digest(link.stem) for link in (first, second)] == [None, None]
    assert bytes(supply(MODULE).artifact) == bytes(negation)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    disk = DiskCache()
    assert (disk.get(negation.key), disk.get_units(units), disk.get_attachment("wrapper")) == (None, {}, None)
    assert supply(MODULE).was_compiled


def test_the_disk_cache_forgets_a_key_that_is_no_longer_trusted(unsigned, signer, monkeypatch):
    DiskCache().put("d" * 64, hlokiln.Artifact(signer.signed_artifact(unsigned)))
    assert DiskCache().get_by_digest("d" * 64)
    monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", RELEASED_KEY)
    assert DiskCache().get_by_digest("d" * 64) is None


def test_trimming_keeps_the_tagged_links_that_lead_somewhere(unsigned, signer, tmp_path, monkeypatch):
    monkeypatch.setenv("HLOKILN_DISK_CACHE_BYTES", str(2 * len(unsigned)))  # At this size, every write trims.
    DiskCache().put("d" * 64, hlokiln.Artifact(unsigned))
    assert DiskCache().get_by_digest("d" * 64)
    DiskCache().put_attachment("large", bytes(len(unsigned)))
    assert [path.suffix for path in (tmp_path / "cache" / "hlokiln" / "tagged-v1").iterdir()] == [".attachment"]


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_tagged_folder_of_version_1_opens_while_its_secret_is_private(signer, tmp_path, mode):
    with tarfile.open(RELEASED.parents[1] / "embedded" / "released" / "tagged-v1.tar.gz") as stored:
        stored.extractall(tmp_path, filter="tar")
    secret = tmp_path / "state" / "hlokiln" / "cache-secret-v1"
    secret.parent.mkdir(parents=True)
    secret.write_bytes(bytes(range(32)))
    secret.chmod(mode)
    disk = DiskCache()
    found = [disk.get_by_digest("d" * 64), disk.get_attachment("wrapper"), disk.get_units(["a" * 64])]
    assert list(map(bool, found)) == [mode == 0o600] * 3
