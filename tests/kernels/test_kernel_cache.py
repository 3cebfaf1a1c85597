"""The cache gives back only machine code that this user stored under the same key."""

import os
import shutil

import pytest

from sgdlimit.kernels import cache


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The file of a kernel that was stored under a umask that lets everyone write."""
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", lambda name: str(tmp_path / name))
    umask = os.umask(0)
    try:
        cache.write(b"key", b"code")
    finally:
        os.umask(umask)
    assert cache.read(b"key") == b"code"
    (only,) = tmp_path.glob("sgdlimit/kernels/*")
    return only


def test_one_kernels_file_does_not_pass_for_anothers(file):
    cache.write(b"other key", b"other code")
    (other,) = set(file.parent.iterdir()) - {file}
    shutil.copy(other, file)
    assert cache.read(b"key") is None


@pytest.mark.parametrize("bit", [0o020, 0o002])
@pytest.mark.parametrize("is_the_folder", [False, True])
def test_what_others_may_write_is_not_loaded_until_it_is_stored_again(is_the_folder, bit, file):
    path = file.parent if is_the_folder else file
    path.chmod(path.stat().st_mode | bit)
    assert cache.read(b"key") is None
    cache.write(b"key", b"code")
    assert cache.read(b"key") == b"code"


def test_another_users_cache_is_neither_read_nor_written(file, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    assert cache.read(b"key") is None
    cache.write(b"other key", b"other code")
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file_in_our_folder_is_not_loaded(file):
    os.chown(file, 12345, -1)
    assert cache.read(b"key") is None


def test_a_link_is_not_followed(file, tmp_path):
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    assert cache.read(b"key") is None
