"""A Zarr store for reading, which checks each file as it is read."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store

from sgdlimit.storage.checksums import Expectation
from sgdlimit.storage.files import DamagedError


class VerifiedStore(Store):
    """It derives from none of Zarr's own stores, so that no way of reading goes round the check."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, root: Path, expected: Expectation) -> None:
        super().__init__(read_only=True)
        self.root, self._expected = root, expected
        self._children: dict[str, set[str]] = {}
        for key in expected.keys:
            while key:
                key, _, name = key.rpartition("/")
                self._children.setdefault(key, set()).add(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VerifiedStore) and other.root == self.root

    def __str__(self) -> str:
        return self.root.as_uri()

    def read(self, key: str) -> bytes | None:
        try:
            data = (self.root / key).read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            data = None
        if not self._expected.holds(key, data):
            node = key.rpartition("/")[0]
            raise DamagedError(f"{node or 'the root'} in {self.root} (its file {key})")
        return data

    def verify(self) -> None:
        """Read every file."""
        for key in self._expected.keys:
            self.read(key)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if byte_range is not None:
            raise NotImplementedError("only sharded arrays are read in parts, and a study has none")
        data = await asyncio.to_thread(self.read, key)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return (self.root / key).is_file()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """What should be there, so that a lost array is an error and not an absence."""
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
