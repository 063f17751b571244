import pytest

from cudadoc.support import memory

V2 = {"memory.max": 1000, "memory.current": 900, "memory.stat": "inactive_file 200"}
V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 900, "memory.stat": "total_active_file 200"}
UNLIMITED = {"memory.max": "max", "memory.current": "1", "memory.stat": ""}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def mount(root, point, system="cgroup2 cgroup rw"):
    return f"30 20 0:26 {root} {point} rw,nosuid shared:4 - {system}\n"


@pytest.mark.parametrize(
    ("membership", "root", "system", "folder", "files"),
    [
        ("0::/jobs/mine", "/", "cgroup2 cgroup rw", "jobs", V2),
        ("4:cpu:/\n3:memory:/gone", "/", "cgroup cgroup rw,memory", "", V1),
        ("3:memory:/docker/a", "/docker/a", "cgroup cgroup rw,memory", "", V1),
        ("0::/../../jupyter-children", "/../..", "cgroup2 cgroup rw", "jupyter-children", V2),
        ("0::/../../jupyter-children", "/../../jupyter-children", "cgroup2 cgroup rw", "", V2),
    ],
)
def test_a_limit_is_found_where_its_group_is_mounted_and_cached_files_are_free(
    tmp_path, membership, root, system, folder, files
):
    write(tmp_path / "own", UNLIMITED)
    write(tmp_path / "mounted" / folder, files)
    mounts = (
        mount("/", "/", "ext4 /dev/a rw") + mount("/", tmp_path / "own") + mount(root, tmp_path / "mounted", system)
    )

    assert [memory.room(group) for group in memory.limited_groups(membership, mounts)] == [300]


def test_colab_also_names_its_group(tmp_path, monkeypatch):
    write(tmp_path, V2)
    monkeypatch.setenv("CGROUP_MEMORY_EVENTS", str(tmp_path / "memory.events"))

    assert [memory.room(group) for group in memory.limited_groups("0::/../../jupyter-children", "")] == [300]


def test_no_limit_is_no_group(tmp_path):
    write(tmp_path, UNLIMITED)

    assert memory.limited_groups("0::/", mount("/", tmp_path)) == []
