"""A read-only Zarr store, which checks each file against `checksums` as it is read.

A lost or changed file is then an error that names its array, where Zarr would read a lost chunk as
NaN or 0. As in Zarr, a *key* is a file's path inside the store.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store

from sgdlimit.storage.checksums import VerifiedFiles


class VerifiedStore(Store):
    """The store that has these files.

    It derives from Zarr's abstract `Store` and not from `LocalStore`, so that no file is read
    without the check. Zarr requires the flags, and all the methods that follow `__str__`.
    """

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, files: VerifiedFiles) -> None:
        super().__init__(read_only=True)
        self.root, self.files = files.root, files
        self._children: dict[str, set[str]] = {}  # The expected names in each folder.
        for key in files.keys:
            while key:  # Go up through the file's folders.
                key, _, name = key.rpartition("/")
                self._children.setdefault(key, set()).add(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VerifiedStore) and other.root == self.root

    def __str__(self) -> str:
        return self.root.as_uri()

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if byte_range is not None:
            raise NotImplementedError("only sharded arrays are read in parts, and a study has none")
        data = await asyncio.to_thread(self.files.read, key)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return (self.root / key).is_file()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Yield the names that should be there, so that a lost array is an error when read."""
        folder = self.root / prefix
        expected = self._children.get(prefix.strip("/"))
        for name in sorted(expected or (path.name for path in folder.glob("[!.]*"))):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for path in (self.root / prefix).rglob("[!.]*"):
            if path.is_file():
                yield path.relative_to(self.root).as_posix()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()
