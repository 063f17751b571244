import pytest

from cudadoc import memory


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/jobs/mine", "jobs", {"memory.max": 1000, "memory.current": 900, "memory.stat": "inactive_file 200"}),
        (
            "4:cpu:/\n3:memory:/gone",
            "memory",
            {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 900, "memory.stat": "total_active_file 200"},
        ),
    ],
)
def test_a_limit_above_the_process_counts_and_cached_files_are_free(tmp_path, membership, folder, files):
    (tmp_path / folder).mkdir()
    for name, text in files.items():
        (tmp_path / folder / name).write_text(f"{text}\n")

    assert [memory.room(*group) for group in memory.limited_groups(membership, tmp_path)] == [300]


def test_no_limit_is_no_group(tmp_path):
    for name, text in {"memory.max": "max", "memory.current": "1", "memory.stat": ""}.items():
        (tmp_path / name).write_text(text)

    assert memory.limited_groups("0::/", tmp_path) == []
