import os
import shutil
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from oomkit.check import environment
from oomkit.check.child.sandbox import redirect
from oomkit.check.child.sandbox.shadow import Shadow
from oomkit.support.patches import Patches


def append(path, _):
    with path.open("a") as file:
        file.write("+")


OPERATIONS = {
    "write": lambda a, b: a.write_text(b.name),
    "append": append,
    "create": lambda a, b: a.touch(exist_ok=False),
    "truncate": lambda a, b: os.truncate(a, 1),
    "unlink": lambda a, b: a.unlink(),
    "mkdir": lambda a, b: a.mkdir(parents=True),
    "rmdir": lambda a, b: a.rmdir(),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "replace": lambda a, b: a.replace(b),
    "copy": lambda a, b: shutil.copy2(a, b),
    "symlink": lambda a, b: a.symlink_to(b.name),
}
paths = st.sampled_from(["file", "link", "new", "empty", "full", "full/file", "full/new", "new/new", "link/file"])


def make(root):
    (root / "empty").mkdir(parents=True)
    (root / "full").mkdir()
    (root / "link").symlink_to("full")
    for name in ("file", "full/file"):
        (root / name).write_text(name)
    return root


def listing(root):
    found = [Path(folder, name) for folder, folders, files in os.walk(root) for name in folders + files]
    return {str(path.relative_to(root)): (path.is_symlink(), path.is_file() and path.read_text()) for path in found}


def play(root, steps):
    """What a script could observe."""
    seen = []
    for name, a, b in steps:
        try:
            OPERATIONS[name](root / a, root / b)
        except OSError:
            seen.append("refused")
        seen.append(listing(root))
    return seen


@example([("replace", "empty", "file")])
@example([("unlink", "link", "link"), ("mkdir", "link/file", "link")])
@given(st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), paths, paths), max_size=8))
def test_any_operations_look_as_they_would_on_the_real_files_and_change_none(tmp_path_factory, steps):
    base = tmp_path_factory.mktemp("files")
    real, users = make(base / "real"), make(base / "users")
    before = listing(users)
    with Patches() as patches:
        redirect.install(patches, Shadow(base / "scratch", [], []))
        seen = play(users, steps)
    assert seen == play(real, steps)
    assert listing(users) == before


def test_a_lock_file_is_left_out_of_the_changes_only_in_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    project = tmp_path / "project"
    folders = project, tmp_path / "cache/huggingface/hub", tmp_path / "cache/huggingface/datasets"
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "old.lock").touch()
    caches = environment.download_caches([project]), environment.other_caches([project])
    shadow = Shadow(tmp_path / "scratch", [], *caches)
    with Patches() as patches:
        redirect.install(patches, shadow)
        for folder in folders:
            (folder / "new.lock").write_text("")
            (folder / "old.lock").unlink()
    assert sorted(shadow.changes()) == [(str(project / "new.lock"), False), (str(project / "old.lock"), True)]
