"""The wording that the readers, the verifier and the shape rules share when they refuse a module.

A refusal is raised with its cause alone. Each caller that knows more about the place then adds a prefix, so that the
user reads `line 7, column 14: instruction 'y' (add) in computation 'main': ` and then the cause.
The error's `place` holds the same as data.
"""

from hlokiln.errors import GraphPlace, ModuleError, TextPlace, UnsupportedModule

ELIDED_CONSTANT = (
    "the constant's values were left out when the module was written ('{...}'). Send the binary proto (in JAX, "
    "lowered.compiler_ir('hlo').as_serialized_hlo_module_proto()), or dump with --xla_dump_large_constants=true"
)
DYNAMIC_SHAPES = "dynamic shapes are not supported"
SEVERAL_DEVICES = "only programs for one device are supported"


def brief(value: object, limit: int = 100) -> str:
    """Return `value` as text, cut to a length that suits a message. A module's names and shapes can be huge."""
    text = str(value)
    return text if len(text) <= limit else text[:limit] + "..."


def quoted(value: object) -> str:
    """Return `value` as brief text in quotes, with control characters escaped."""
    return repr(brief(value))


def located(error: ModuleError, prefix: str, place: TextPlace | GraphPlace | None = None) -> ModuleError:
    """Return an error of the same type whose message starts with `prefix`. It takes `place` unless it has one."""
    outer = type(error)(f"{prefix}: {error}")
    outer.place = error.place or place
    return outer


def in_text(error: ModuleError, place: TextPlace | None) -> ModuleError:
    """Return `error` at a line and a column, if those are known."""
    return located(blaming(error, place), str(place)) if place else error


def in_instruction(error: ModuleError, name: str, opcode: str, computation: str, word: str = "") -> ModuleError:
    """Return `error` at an instruction, or at one `word` of it."""
    operation = f" ({brief(opcode)})" if opcode else ""
    prefix = f"instruction {quoted(name)}{operation} in computation {quoted(computation)}"
    return located(error, prefix, GraphPlace(computation, name, word))


def blaming(error: ModuleError, place: TextPlace | GraphPlace) -> ModuleError:
    """Set the place of `error` without changing its message, and return it."""
    error.place = place
    return error


def unsupported_layout(feature: str) -> UnsupportedModule:
    return UnsupportedModule(f"only dense, untiled layouts are supported, but this layout has {quoted(feature)}")


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return a phrase such as "1 operand" or "2 operands"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
