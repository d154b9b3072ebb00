import ml_dtypes
import numpy as np

from hlokiln.format.dtypes import DTYPE_NAMES, DTYPES, finfo, itemsize
from tests.hlokiln.support import MODULES_OF_NUMPY_TYPES, in_new_process


def test_names_and_sizes_agree_with_the_dtypes():
    assert {element: dtype.name for element, dtype in DTYPES.items()} == DTYPE_NAMES
    assert [itemsize(element) for element in DTYPES] == [dtype.itemsize for dtype in DTYPES.values()]
    assert (DTYPES["bf16"], DTYPES["pred"], DTYPES.get("token")) == (ml_dtypes.bfloat16, np.bool_, None)
    assert (finfo("bf16").nmant, finfo("f16").nmant) == (7, 10)


def test_only_a_narrow_type_imports_ml_dtypes():
    program = """
import importlib, pkgutil, sys
import numpy as np
import emitters, hlokiln, service
sys.modules['torch'] = None  # The walk itself tries to import each package.
from hlokiln.format.dtypes import DTYPES

need_a_framework = ("emitters.aten", "hlokiln.adapters.", "hlokiln.runtime.host.ffi", "hlokiln.runtime.host.stateful")
for package in (emitters, service, hlokiln):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.startswith(need_a_framework) and "stablehlo" not in module.name:
            importlib.import_module(module.name)
for text in sys.argv[1:]:
    artifact = emitters.compile(text)
    artifact.load()(*(np.ones(each["shape"], DTYPES[each["dtype"]]) for each in artifact.signature["parameters"]))
    emitters.compile(text, "sm_90")
print("ml_dtypes" in sys.modules)
print(emitters.compile("ENTRY e { x = bf16[] parameter(0)  ROOT y = bf16[] add(x, x) }").load()(1.5)[0].dtype)
"""
    assert in_new_process(program, *MODULES_OF_NUMPY_TYPES).split() == ["False", "bfloat16"]
