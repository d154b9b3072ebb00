"""The JSON documents of the API. Their class names are released, as the names of the schemas in openapi.yaml."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from service.cache.entry import CacheStatus, Entry, Record
from service.cache.pins import Pin
from service.cache.stores.base import EntryRow
from service.common import documents
from service.common.naming import LABEL

_WHY = "What had changed since the previous module of the same name, and so caused the compile."
_EXAMPLE_KEY = "5d41f0c2" * 8
_EXAMPLE_ARRAYS: Any = [{"dtype": "f32", "shape": [4]}]


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = Field(examples=["urn:hlokiln:malformed-module"])
    title: str = Field(examples=["Bad Request"])
    status: int = Field(examples=[400])
    detail: str = Field(description="The cause. For a bad module, it names the instruction or the line and column.")


class Array(BaseModel):
    """The type of one parameter or result."""

    dtype: str = Field(description="HLO's name for the element type.")
    shape: list[int]


class Signature(BaseModel):
    """A module's parameters and results. Tuples are flattened depth-first, and tokens are left out."""

    parameters: list[Array]
    results: list[Array]


class Compiled(BaseModel):
    """The reply to a request to compile: a description of the artifact."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "key": _EXAMPLE_KEY,
                    "cache": "miss",
                    "target": "x86-64-v3",
                    "artifact_url": f"/artifacts/{_EXAMPLE_KEY}",
                    "signature": {"parameters": _EXAMPLE_ARRAYS, "results": _EXAMPLE_ARRAYS},
                    "size": 8192,
                }
            ]
        }
    )

    key: str
    cache: CacheStatus
    target: str = Field(description="The resolved target.")
    artifact_url: str = Field(description="Relative to the service's URL.")
    signature: Signature
    size: int = Field(description="The artifact's size in bytes.")
    why: list[str] | None = Field(default=None, description=_WHY)

    @classmethod
    def of(cls, entry: Entry, status: CacheStatus) -> Self:
        artifact = entry.artifact
        return cls(
            key=artifact.key,
            cache=status,
            target=artifact.target,
            artifact_url=f"/artifacts/{artifact.key}",
            signature=Signature.model_validate(artifact.signature),
            size=entry.record.size,
            why=entry.why(status) or None,
        )


class Job(BaseModel):
    """The state of the job that answers an asynchronous request."""

    id: str
    url: str = Field(description="Where to poll, relative to the service's URL.")
    state: Literal["queued", "running", "done", "failed"]
    result: Compiled | None = Field(default=None, description="Present once the job is done.")
    error: Problem | None = Field(default=None, description="Present once the job has failed.")


class Jobs(BaseModel):
    """The jobs that a request to warm has started."""

    jobs: list[Job] = Field(description="One job for each module, in the order of the modules.")


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: str | None = None
    options: dict[str, Any] = {}


class Digests(_Request):
    """A request to learn which modules are not cached for this target and these options."""

    digests: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = Field(
        max_length=10_000, description="The SHA-256 of each module's bytes, as they would be sent."
    )


class Missing(BaseModel):
    """The modules that are not known to be cached."""

    missing: list[str] = Field(description="The digests for which the cache has no entry.")


class Warming(_Request):
    """A request to compile modules at low priority."""

    modules: list[Base64Bytes] = Field(max_length=100, description="Bodies as for `POST /compile`, each in base64.")
    pin: str | None = Field(
        default=None, pattern=LABEL, description="A label to pin the modules under. It needs the admin scope."
    )


class Listing(BaseModel):
    """One entry in a list of entries: its record, and the figures on its use."""

    key: str
    name: str
    target: str
    options: dict[str, bool]
    compiler: str
    size: int = Field(description="The artifact's size in bytes.")
    stored_bytes: int = Field(description="The bytes that the entry counts for in the budget.")
    timings: dict[str, float] = Field(description="The seconds that each stage of the compile took.")
    created: float = Field(description="When the entry was compiled, in Unix seconds.")
    used: float = Field(description="When the entry was last requested, in Unix seconds.")
    why: list[str] = Field(description=_WHY)
    hits: int
    pinned: bool
    twins: list[str] = Field(description="The other names that the same module has been sent under: the latest 16.")

    @classmethod
    def of(cls, entries: Iterable[EntryRow]) -> list[Self]:
        """Return a listing for each row whose record this release can read."""
        return [
            cls.model_validate(row._asdict() | {"stored_bytes": row.size} | vars(record))
            for row in entries
            if (record := documents.read(Record, row.record))
        ]


class Entries(BaseModel):
    """One page of a list of entries."""

    entries: list[Listing]
    next: int | None = Field(default=None, description="The cursor of the next page. The last page has none.")


class Pins(BaseModel):
    """All the pins."""

    pins: list[Pin]


class Targets(BaseModel):
    """The targets that a node compiles for."""

    targets: list[str] = Field(examples=[["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"]])
    host: str = Field(description="What this node resolves `host` to.", examples=["x86-64-v3"])


class Health(BaseModel):
    """The reply of a health check that has passed."""

    status: Literal["ok"] = "ok"
