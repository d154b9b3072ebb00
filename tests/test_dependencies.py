import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# JAX, PyTorch and TensorFlow depend on none of these, so a cap on them cannot hold a framework back.
MAY_BE_CAPPED = {"llvmlite", "pebble", "pydocket"}


def test_no_requirement_can_keep_the_newest_framework_from_installing():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    capped = {each.name for each in requirements if any(clause.operator != ">=" for clause in each.specifier)}
    assert capped <= MAY_BE_CAPPED
