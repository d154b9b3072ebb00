"""A damaged module, in any form, is either refused cleanly or accepted as a module that the passes can rely on.

For a long run, set HLOKILN_FUZZ_EXAMPLES.
"""

import copy
import functools
import os
import random
import re

import numpy as np
import pytest

import emitters
from emitters.hlo import canonical
from emitters.hlo.printer import print_module
from emitters.hlo.shapes import TOKEN, TupleShape, leaves
from hlokiln.errors import ModuleError
from tests.emitters.hlo.samples import SAMPLES
from tests.emitters.hlo.support import encoded, entry, to_json, to_proto
from tests.emitters.hlo.test_forms import NOT_IN_EVERY_XLA
from tests.emitters.hlo.test_readers import SPELLINGS

EXAMPLES = int(os.environ.get("HLOKILN_FUZZ_EXAMPLES", "1000"))
WORD = re.compile(r"[A-Za-z_][\w\-]*|-?\d+|\s+|.")
NUMBERS = [-1, 0, 0, 1, 1, 2, 3, 4, 7, 1 << 31, (1 << 63) - 1, -(1 << 63), 1 << 64]
TYPES = ["pred", "s2", "u4", "s8", "u16", "s32", "u64", "f4e2m1fn", "f8e5m2", "bf16", "f16", "f64", "c64", "token"]


@functools.cache
def seeds(form):
    if form is str:
        return [*map(entry, SAMPLES.values()), *SPELLINGS.values()]
    return [form(entry(body)) for name, body in SAMPLES.items() if name not in NOT_IN_EVERY_XLA]


def damaged_text(rng):
    tokens = WORD.findall(rng.choice(seeds(str)))
    for _ in range(rng.randint(1, 3)):
        at = len(tokens) - 1 - min(int(rng.expovariate(1 / 50)), len(tokens) - 1)
        other = rng.choice(WORD.findall(rng.choice(seeds(str)))[-80:])
        tokens[at] = rng.choice(["", other, tokens[at] + other, rng.choice(tokens), chr(rng.randrange(300))])
    return "".join(tokens)


def changed_values(rng):
    """Return a sample that is still well-formed text, but has other numbers and types.

    Usually every use of a number or type is changed, because a consistent change gets furthest through the verifier.
    """
    head, body = entry(rng.choice(list(SAMPLES.values()))).split("ENTRY")
    for _ in range(rng.randint(1, 3)):
        found = rng.choice(list(re.finditer(r"\b(?:pred|bf16|[sufc]\d+)\b|(?<=[\[,{=:x_])\d+|$", body)))
        if found[0].isdigit():
            new = str(rng.choice(NUMBERS))
            everywhere = re.sub(rf"(?<=[\[,{{=:x_]){found[0]}(?!\d)", new, body)
        else:
            new = rng.choice(TYPES)
            head, everywhere = (re.sub(rf"\b{found[0]}\[", f"{new}[", part) for part in (head, body))
        body = everywhere if rng.random() < 0.7 else body[: found.start()] + new + body[found.end() :]
    return f"{head}ENTRY{body}"


def damaged_proto(rng):
    data = bytearray(rng.choice(seeds(to_proto)))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 1, 0, 2])] = [rng.choice([0, 1, 2, 3, 255, rng.randrange(256)])]
    return bytes(data)


def _slots(value):
    """Yield the container and the key of every value in a JSON document."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _slots(value[key])


def damaged_json(rng):
    document = copy.deepcopy(rng.choice(seeds(to_json)))
    for _ in range(rng.randint(1, 2)):
        holder, key = rng.choice(list(_slots(rng.choice([document, {"": document.get("computations")}])))[-90:])
        donor, donor_key = rng.choice(list(_slots(rng.choice(seeds(to_json))["computations"][-1])))
        borrowed = copy.deepcopy(donor[donor_key])
        if isinstance(holder, dict) and rng.random() < 0.3:
            holder[str(donor_key)] = borrowed
        elif rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice([borrowed, rng.choice(NUMBERS), None, True, 1.5, "\ud800", [], {}, [[]]])
    return document


def survivors(damage, count):
    """Yield the canonical bytes of those among `count` damaged modules that are accepted."""
    for seed in range(count):
        source = damage(random.Random(seed))
        try:
            yield encoded(source)
        except ModuleError:
            continue
        except Exception as crash:
            crash.add_note(f"{damage.__name__}, seed {seed}: {source!r}")
            raise


@pytest.mark.parametrize("damage", [damaged_text, changed_values, damaged_proto, damaged_json])
def test_a_damaged_module_is_refused_or_sound(damage):
    accepted = set(survivors(damage, EXAMPLES))
    assert 10 < len(accepted) < EXAMPLES
    for data in accepted:
        assert encoded(print_module(canonical.decode(data))) == data


def _arrays(*shapes):
    return [shape for shape in leaves(TupleShape(shapes)) if shape.element is not TOKEN]


@pytest.mark.parametrize("damage", [damaged_text, changed_values])
def test_what_the_verifier_accepts_compiles_and_runs(damage):
    accepted = sorted(set(survivors(damage, EXAMPLES)))
    for data in random.Random(0).sample(accepted, min(EXAMPLES // 50, len(accepted))):
        module = canonical.decode(data)
        instructions = module.entry.instructions()
        if any(shape.nbytes > 1 << 20 for instruction in instructions for shape in leaves(instruction.shape)):
            continue
        run = emitters.compile(print_module(module)).load()
        if any(instruction.opcode == "while" for instruction in instructions):
            continue  # A changed loop may never end.
        results = run(*(np.ones(shape.dims, shape.element.dtype) for shape in _arrays(*module.parameter_shapes)))
        expected = [(shape.element.dtype, shape.dims) for shape in _arrays(module.result_shape)]
        assert [(result.dtype, result.shape) for result in results] == expected
