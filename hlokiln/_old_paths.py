"""Keeps the import paths of earlier releases working.

An old path imports as a module that holds the public names of the modules that took its place. That module is made
only when a program asks for it. Nothing in hlokiln itself uses an old path.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from hlokiln import forks

# Each old module, and the modules that hold its contents. All are relative to `hlokiln`.
_MOVED: dict[str, list[str]] = {
    "abi": ["format.abi"],
    "adapters.interface": ["adapters.base"],
    "adapters.jax_arrays": ["adapters.jax.arrays"],
    "adapters.jax_function": ["adapters.jax.adapter"],
    "adapters.jax_lowering": ["adapters.jax.portable"],
    "adapters.nnx_state": ["adapters.jax.nnx_state"],
    "adapters.stablehlo": ["format.stablehlo"],
    "adapters.stages": ["adapters.jitted"],
    "adapters.torch_module": ["adapters.torch.adapter"],
    "arguments": ["runtime.arguments"],
    "artifact": ["format.container", "runtime.artifact"],
    "async_client": ["client.asynchronous"],
    "blocks": ["runtime.memory"],
    "dtypes": ["format.dtypes"],
    "executable": ["runtime.executable"],
    "folders": ["client.folders"],
    "gpu": [],
    "gpu.arrays": ["runtime.gpu.arrays"],
    "gpu.cuda": ["runtime.gpu.cuda"],
    "gpu.device": ["runtime.gpu.device"],
    "gpu.executable": ["runtime.gpu.executable"],
    "gpu.plan": ["format.launch_plan"],
    "gpu.walk": ["runtime.gpu.walk"],
    "linker": ["runtime.linker"],
    "targets": ["format.targets"],
    "threads": ["runtime.cores", "runtime.threads"],
    "transport": ["client.transport"],
}

# For each old module, the present name of everything in it that was renamed.
_RENAMED: dict[str, dict[str, str]] = {
    "adapters.interface": {"Program": "Specialization"},
    "adapters.stages": {"Compiled": "CompiledFunction", "Lowered": "LoweredFunction"},
    "arguments": {"Layout": "ArrayLayout"},
    "blocks": {"Block": "AlignedBuffer"},
    "gpu.device": {"Call": "BoundLaunch"},
    "gpu.plan": {
        "Conditional": "ConditionalStep",
        "Kernel": "EntryPoint",
        "Launch": "LaunchStep",
        "Plan": "LaunchPlan",
        "While": "WhileStep",
    },
    "threads": {"usable_cores": "pool_threads"},
}


class _Importer:
    """A finder and loader for `sys.meta_path`, which knows only the old paths."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not _is_old(name):
            return None
        return ModuleSpec(name, self, is_package=name == "hlokiln.gpu")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        old, names = module.__name__.removeprefix("hlokiln."), vars(module)
        for new in _MOVED[old]:
            contents = vars(importlib.import_module(f"hlokiln.{new}"))
            names.update({name: value for name, value in contents.items() if not name.startswith("_")})
        names.update({before: names[after] for before, after in _RENAMED.get(old, {}).items()})
        names["__getattr__"] = attributes_of(module.__name__)


def install() -> None:
    """Make the old paths importable.

    The finder comes first, because an upgraded checkout may still have an old folder, with only bytecode in it, which
    Python's own finder would take for a namespace package.
    """
    sys.meta_path.insert(0, _Importer())


def attributes_of(package: str) -> Callable[[str], ModuleType]:
    """Return a `__getattr__` for `package`, so that `hlokiln.targets` works after a plain `import hlokiln`."""

    def old_submodule(name: str) -> ModuleType:
        if not _is_old(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with forks.postponed():
            return importlib.import_module(f"{package}.{name}")

    return old_submodule


def _is_old(name: str) -> bool:
    return name.startswith("hlokiln.") and name.removeprefix("hlokiln.") in _MOVED
