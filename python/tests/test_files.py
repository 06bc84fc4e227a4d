import io
import os
import random
import tarfile

import pytest

import torpor
from torpor._archive import unpack

DATA = random.Random(2).randbytes(2_500_000)


def test_files(sandbox):
    files, name = sandbox.files, "d/a b+&#%é"
    assert files.write(name, "é\r\n", mode=0o600).mode == 0o600
    assert files.read(name) == "é\r\n"
    files.write("d/big", DATA)
    assert files.read_bytes("d/big") == b"".join(files.read_stream("d/big")) == DATA
    with pytest.raises(torpor.TorporError, match="raise `max_bytes`"):
        files.read_bytes("d/big", max_bytes=len(DATA) - 1)
    files.move("d/big", f"{files.mkdir('d/e').path}/big")
    assert [(entry.name, entry.type) for entry in files.list("d")] == [("a b+&#%é", "file"), ("e", "directory")]
    with pytest.raises(torpor.ForbiddenError):
        files.write("/etc/x", "")
    assert files.write("/etc/x", "", user="root").size == 0
    files.remove("d", recursive=True)
    assert not files.exists("d")


def test_a_source_that_fails_leaves_the_old_file(sandbox):
    def broken():
        yield DATA
        raise OSError("the source broke")

    sandbox.files.write("whole", "old")
    with pytest.raises(OSError, match="the source broke"):
        sandbox.files.write("whole", broken())
    assert sandbox.files.read("whole") == "old"


def test_a_listing_is_read_to_its_end(sandbox):
    sandbox.exec("mkdir many; cd many; touch {1..1005}", check=True)
    assert len({entry.name for entry in sandbox.files.list("many")}) == 1005


def test_a_file_goes_there_and_back(sandbox, tmp_path):
    (tmp_path / "tool").write_bytes(DATA)
    (tmp_path / "tool").chmod(0o700)
    progress = []
    assert sandbox.upload(tmp_path / "tool", "/tmp", on_progress=progress.append).path == "/tmp/tool"
    assert progress[-1] == sandbox.download("/tmp/tool", f"{tmp_path}/back/").bytes == len(DATA)
    assert (tmp_path / "back/tool").read_bytes() == DATA
    assert (tmp_path / "back/tool").stat().st_mode & 0o777 == 0o700
    with pytest.raises(torpor.NotFoundError):
        sandbox.download("missing", tmp_path / "tool")
    assert sorted(os.listdir(tmp_path)) == ["back", "tool"]
    (tmp_path / "link").symlink_to("tool")
    sandbox.download("/etc/hostname", tmp_path / "link")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "tool").read_text()) == (True, f"{sandbox.id}\n")


def test_a_directory_goes_there_and_back(sandbox, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "sub/empty").mkdir(parents=True)
    (source / "sub" / ("é" * 100)).write_bytes(DATA)
    os.link(source / "sub" / ("é" * 100), source / "-twin")
    (source / "sub/inside").symlink_to("../-twin")
    (source / "outside").symlink_to("../elsewhere")
    os.mkfifo(source / "pipe")
    assert sandbox.upload(source, "tree") == torpor.Transferred("tree", 2, len(DATA), ["pipe"])
    assert sandbox.download("tree", copy) == torpor.Transferred(str(copy), 2, len(DATA), ["outside"])
    assert (copy / "sub/inside").read_bytes() == (copy / "sub" / ("é" * 100)).read_bytes() == DATA
    assert (copy / "sub/empty").is_dir()
    (copy / "-twin").write_text("mine")
    with pytest.raises(torpor.ConflictError, match='"tree/"'):
        sandbox.download("tree", copy)
    assert (copy / "-twin").read_text() == "mine"
    sandbox.download("tree/", copy)
    assert (copy / "-twin").read_bytes() == DATA
    with pytest.raises(torpor.TorporError, match="Permission denied"):
        sandbox.upload(source, "/etc")


def archive_of(entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode = kind, target, 0o4755
            tar.addfile(entry, io.BytesIO())
    archive.seek(0)
    return archive


def test_no_archive_reaches_outside_its_directory(tmp_path):
    rng, refused = random.Random(3), 0
    names = ["a", "b", "a/b", "a/b/c", "b/secret", "old", "old/secret", "..", "../secret", ".", "a/..", "b/../secret"]
    kinds = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]
    for case in range(500):
        outer = tmp_path / str(case)
        root, secret = outer / "root", outer / "secret"
        root.mkdir(parents=True)
        secret.write_text("mine")
        (root / "old").symlink_to("..")
        targets = [name for name in names if not name.startswith("old")] + [str(secret)]
        entries = [(rng.choice([*names, str(secret)]), rng.choice(kinds), rng.choice(targets)) for _ in range(4)]
        try:
            unpack(archive_of(entries), root, torpor.Transferred(""))
        except (torpor.TorporError, OSError):
            refused += 1
        assert sorted(os.listdir(outer)) == ["root", "secret"], entries
        assert (secret.read_text(), secret.stat().st_nlink) == ("mine", 1), entries
        for folder, folders, files in os.walk(root):
            for path in (os.path.join(folder, name) for name in folders + files if name != "old"):
                assert os.path.realpath(path).startswith(str(root)), entries
                assert not os.lstat(path).st_mode & 0o4000, entries
    assert 0 < refused < 500


def test_a_broken_archive_is_refused(tmp_path):
    with pytest.raises(torpor.TorporError, match="broken archive"):
        unpack(io.BytesIO(DATA), tmp_path, torpor.Transferred(""))


@pytest.mark.parametrize(("shared", "own", "cause"), [({"a": "b"}, {}, "global"), ({}, {"a": "b" * 2**16}, "64 KiB")])
def test_headers_that_would_fill_the_memory_are_refused(tmp_path, shared, own, cause):
    archive, entry = io.BytesIO(), tarfile.TarInfo("file")
    entry.pax_headers = own
    with tarfile.open(fileobj=archive, mode="w", pax_headers=shared) as tar:
        tar.addfile(entry, io.BytesIO())
    archive.seek(0)
    with pytest.raises(torpor.TorporError, match=cause):
        unpack(archive, tmp_path, torpor.Transferred(""))
