import pytest

from hlokiln.errors import QueueFull
from service.common.memory import memory_limits
from service.compile.admission import SMALL_BYTES, Admission, Hold


def test_small_and_large_requests_have_a_budget_each():
    admission = Admission(2 * SMALL_BYTES)
    huge, first, second, third = (Hold(admission) for _ in range(4))
    huge.grow_to(100 * SMALL_BYTES)  # It is alone among the large ones.
    with Hold(admission, SMALL_BYTES):
        first.grow_to(SMALL_BYTES)
        for hold, size in [(second, 1), (first, SMALL_BYTES + 1), (first, 1)]:
            with pytest.raises(QueueFull):
                hold.grow_to(size)
        third.grow_to(SMALL_BYTES)  # The first one's bytes were released when it was refused.
        assert (admission.held_bytes, admission.refusals) == (102 * SMALL_BYTES, 2)
    for hold in (huge, first, third, third):
        hold.release()
    assert admission.held_bytes == 0


def test_the_memory_limits_of_both_versions_of_control_groups(tmp_path):
    files = {"memory.max": "max", "pod/memory.max": "300", "pod/app/memory.max": "200"}
    files |= {"memory/old/memory.limit_in_bytes": "100", "member": "0::/pod/app\n4:memory:/old"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sorted(memory_limits(tmp_path, tmp_path / "member")) == [100, 200, 300]
