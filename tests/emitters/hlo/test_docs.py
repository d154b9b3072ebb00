"""The manual's pages on modules and operations agree with the code."""

import runpy
from pathlib import Path

from emitters import limits
from tests.emitters.hlo.support import verified

ROOT = Path(__file__).parents[3]


def test_the_table_of_operations_is_current():
    page = runpy.run_path(str(ROOT / "scripts/operations_table.py"))["page"]()
    assert (ROOT / "docs/operations.md").read_text() == page, "run python scripts/operations_table.py"


def test_every_limit_is_documented_with_its_value():
    rows = (ROOT / "docs/modules.md").read_text().splitlines()
    for name in filter(str.isupper, vars(limits)):
        value = getattr(limits, name)
        spelled = f"{value >> 30:,} GiB" if name.endswith("BYTES") else f"{value:,}"
        assert any(row.startswith(f"| `{name}` | {spelled} |") for row in rows), name


def test_the_example_of_text_is_a_module():
    example = (ROOT / "docs/modules.md").read_text().split("```")[1]
    assert verified(example).result_shape.dims == (8,)
