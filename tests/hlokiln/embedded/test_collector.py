"""A compile in the user's process pauses Python's garbage collector, and leaves it as it was."""

import gc
import os

import pytest

from emitters import pipeline
from hlokiln.embedded import compiler
from hlokiln.errors import ModuleError

MODULE = b"ENTRY e { x = f32[] parameter(0)  ROOT y = f32[] negate(x) }"


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_it_was_even_by_a_refusal(is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        compiler.identify(MODULE, "x86-64-v2", {}).build()
        assert gc.isenabled() == is_on
        with pytest.raises(ModuleError):
            compiler.identify(b"ENTRY e {", "x86-64-v2", {})
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_collector_is_off_during_a_compile_but_on_in_a_child_forked_then(monkeypatch):
    def identify(*args, original=pipeline.identify):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        assert (gc.isenabled(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == (False, True)
        return original(*args)

    monkeypatch.setattr(pipeline, "identify", identify)
    compiler.identify(MODULE, "x86-64-v2", {})
