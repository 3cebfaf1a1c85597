"""Compiled kernels, kept in the user's cache folder.

The files are machine code, which runs with the user's rights. So a file is loaded only if no other
user could have written it. A cache that cannot be used costs a compilation, and is no error.
A kernel's *key* is all that its code depends on. Its file has a checksum, and then the code.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _file(key: bytes) -> Path:
    name = hashlib.sha256(key).hexdigest()[:32]  # Half will do, since the checksum covers the key.
    return Path(platformdirs.user_cache_dir("sgdlimit"), "kernels", name)


def _checksum(key: bytes, code: bytes) -> bytes:
    """Hash the key with the code, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(hashlib.sha256(key).digest() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """Say whether a file or a folder is this user's, and no other user may write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: bytes) -> bytes | None:
    """Return the code that this user stored under the key, or None if it is not there and whole."""
    file = _file(key)
    with contextlib.suppress(OSError):
        if not _is_private(file.parent.stat()):
            return None
        # The open file is checked, since its name could be given to another in the meantime. The
        # flags refuse a symbolic link, and keep a named pipe from blocking.
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
            stored = stream.read() if _is_private(os.fstat(stream.fileno())) else b""
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, code):
            return code
    return None


def write(key: bytes, code: bytes) -> None:
    """Store the code under the key, and close the folder to other users. Do nothing if the folder
    is another user's, or cannot be written."""
    file = _file(key)
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if file.parent.stat().st_uid != os.geteuid():
            return
        file.parent.chmod(0o700)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            unfinished = Path(scratch, file.name)
            unfinished.touch(mode=0o600)
            unfinished.write_bytes(_checksum(key, code) + code)
            unfinished.replace(file)  # A reader sees all of it or none.
