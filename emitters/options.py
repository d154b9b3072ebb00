"""The options of a compile. Every one of them is part of the cache key."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from hlokiln.errors import InvalidRequest


@dataclass(frozen=True)
class Options:
    """The liberties that the compiler may take with floating-point results."""

    allow_excess_precision: bool = False
    """Lets f16 and bf16 values stay wide inside a kernel."""
    allow_contraction: bool = True
    """Lets a multiply and an add in f32 or f64 round once, as one fused multiply-add."""

    @classmethod
    def parse(cls, given: Mapping[str, object] | None) -> "Options":
        """Return the options that a request gives, or raise `InvalidRequest` for one that is unknown or not a bool."""
        known = [field.name for field in fields(cls)]
        chosen = {}
        for name, value in (given or {}).items():
            if name not in known:
                raise InvalidRequest(f"unknown option {name!r}; the options are {', '.join(known)}")
            if not isinstance(value, bool):
                raise InvalidRequest(f"the option {name} is true or false, not {value!r}")
            chosen[name] = value
        return cls(**chosen)
