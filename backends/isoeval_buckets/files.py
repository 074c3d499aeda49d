"""The ``Files`` of a folder in a bucket. No error repeats the client's or the server's words, which may hold a key."""

from __future__ import annotations

import errno
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from isoeval.plugin_api import IsoevalError, RunError
from isoeval_buckets.stores import store_for

_PART_BYTES, _PARTS_AT_ONCE = 8 * 1024**2, 4
_CHECK = "Check the bucket's name, and the credentials, region and endpoint in the environment"


class BucketFiles:
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self._hasty, self._patient = store_for(url, False), store_for(url, True)
        except IsoevalError:
            raise
        except Exception as error:  # Each cloud's credentials have errors of their own.
            raise RunError(f"No client can be made for {url!r} ({type(error).__name__}). {_CHECK}.") from None
        # A wrong endpoint should show at once, and a server that has answered is waited for.
        self._store = self._hasty

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketFiles, (self._url,)

    def names(self) -> list[str]:
        with self._asking():
            found = obstore.list_with_delimiter(self._store)
        # Consoles mark a folder with an empty object of its own name.
        return [name for name in (*(own["path"] for own in found["objects"]), *found["common_prefixes"]) if name]

    def stat(self, name: str) -> tuple[int, tuple[object, object]]:
        with self._asking():
            found = obstore.head(self._store, name)
        return found["size"], (found["e_tag"], found["last_modified"])

    def read(self, name: str, start: int = 0, stop: int | None = None) -> memoryview:
        if start == 0 and stop is None:
            with self._asking():
                return memoryview(obstore.get(self._store, name).bytes())
        with self._asking():
            try:
                if stop is not None and start < stop:
                    return memoryview(obstore.get_range(self._store, name, start=start, end=stop))
            except BaseError as error:
                if "416 Range Not Satisfiable" not in str(error):
                    raise
        size = self.stat(name)[0]
        return self.read(name, start, size) if stop is None and start < size else memoryview(b"")

    @contextmanager
    def put(self, name: str) -> Iterator[BinaryIO]:
        writer = obstore.open_writer(self._store, name, buffer_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
        yield cast(BinaryIO, _Upload(writer, self._asking))
        with self._asking():
            writer.close()

    def put_if_absent(self, name: str, data: bytes) -> bool:
        if not self._create(name, data):
            return False
        if self._create(name, data):
            self.delete(name)
            raise OSError(errno.ENOTSUP, "the server ignores conditional puts, so two jobs could mix their files")
        return True

    def delete(self, name: str) -> None:
        with self._asking():
            obstore.delete(self._store, name)

    def _create(self, name: str, data: bytes) -> bool:
        with self._asking():
            try:
                obstore.put(self._store, name, data, mode="create")
            except (AlreadyExistsError, PreconditionError):
                return False
        return True

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            text = str(error)
            status, code = re.search(r"status code: (\d{3})", text), re.search(r"<Code>(\w{1,60})</Code>", text)
            if isinstance(error, FileNotFoundError) and not (code and re.search("Bucket|Container", code[1])):
                raise FileNotFoundError(errno.ENOENT, "it is missing") from None
            answer = " ".join(found[1] for found in (status, code) if found)
            problem = f"the server answered {answer}" if answer else "the server or the credentials cannot be reached"
            raise OSError(errno.EIO, f"{problem}. {_CHECK}") from None
        self._store = self._patient


class _Upload(io.RawIOBase):
    """A file that is sent in parts as it is written. Only the writer's own ``close`` makes it appear."""

    def __init__(self, writer: Any, asking: Any) -> None:
        self._writer, self._asking, self._size = writer, asking, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        with self._asking():
            for start in range(0, len(view), _PART_BYTES):
                # A copy, since the part is sent after the caller may have reused its memory.
                self._writer.write(bytes(view[start : start + _PART_BYTES]))
        self._size += len(view)
        return len(view)
