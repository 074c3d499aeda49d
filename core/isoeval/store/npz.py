"""Shards as .npz files, which plain ``numpy.load`` opens."""

from __future__ import annotations

import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from functools import reduce
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from zlib_ng import zlib_ng

from isoeval.base.blocks import Block
from isoeval.base.columns import TEXT_DTYPES, Column, Field, is_dense
from isoeval.base.errors import is_system_failure
from isoeval.base.host import CARRIERS, Array, host_dtype
from isoeval.base.slabs import stretches_of
from isoeval.store.ranges import Bytes, BytesFile

INDEX_KEY = "@index"

# Deflate cannot pack more than this many bytes into one.
MAX_EXPANSION = 1032
_ALIGNMENT = 64
# Without the name and the padding, and with the fields for 64-bit sizes and for alignment.
_LOCAL_HEADER_BYTES = 30 + 20 + 6

# What zipfile and NumPy raise on bytes that are not what they should be.
READ_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def key_for(name: str) -> str:
    """Return a field's key in the file: its name, or a hash if zip or NumPy would mangle the name."""
    plain = re.fullmatch(r"\w[\w .-]{0,127}", name) and not name.endswith(".npy")
    return name if plain else "@" + xxhash.xxh3_64_hexdigest(name.encode("utf-8", "surrogatepass"))


def _values_key(key: str, field: Field) -> str:
    # Only an array that means what it says has the field's own name.
    if not is_dense(field):
        return f"{key}@values"
    return f"{key}@{field.dtype}" if field.dtype in CARRIERS else key


def _stored_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint8" if dtype in TEXT_DTYPES else CARRIERS.get(dtype, dtype))


def write_npz(file: Any, blocks: Sequence[Block], fields: dict[str, Field], compress: bool) -> None:
    """Write the blocks' rows as one shard, without joining them in memory or seeking in the file."""
    rows, archive = sum(len(block.indices) for block in blocks), NpzArchive(file, compress)
    for name, field in fields.items():
        columns = [block.columns[name] for block in blocks]
        values = [column.values for column in columns]
        shape: Any = (rows, *field.shape) if is_dense(field) else (sum(part.size for part in values),)
        archive.add(_values_key(key_for(name), field), _stored_dtype(field.dtype), shape, values)
        if not is_dense(field):
            shapes = [column.row_shapes() for column in columns]
            archive.add(f"{key_for(name)}@shapes", shapes[0].dtype, (rows, shapes[0].shape[1]), shapes)
    indices = [block.indices.astype(np.int64, copy=False) for block in blocks]  # int32 with NumPy 1 on Windows.
    archive.add(INDEX_KEY, np.dtype(np.int64), (rows,), indices)
    archive.finish()


class NpzArchive:
    """Writes an .npz file in the zip64 format. zipfile's own checksum would take as long as the writing."""

    def __init__(self, file: Any, compress: bool = False) -> None:
        self._file = file
        self._compress = compress
        self._directory: list[bytes] = []

    def add(self, key: str, dtype: np.dtype[Any], shape: tuple[int, ...], parts: Sequence[Array]) -> None:
        """Write one array, given the parts that its elements are in."""
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        # Few and large, since after each call this thread has to wait for the interpreter's lock.
        pieces: list[Any] = [header.getvalue(), *(stretch.data for stretch in stretches_of(parts))]
        size, checksum = sum(map(len, pieces)), reduce(lambda crc, piece: zlib_ng.crc32(piece, crc), pieces, 0)
        if self._compress:
            deflate = zlib.compressobj(1, wbits=-15)
            pieces = [*map(deflate.compress, pieces), deflate.flush()]
        name, offset, stored = f"{key}.npy".encode(), self._file.tell(), sum(map(len, pieces))
        method = zipfile.ZIP_DEFLATED if self._compress else zipfile.ZIP_STORED
        # The version, the flag for UTF-8, the method, and 1980-01-01. The sizes are in the extra field.
        entry = struct.pack("<5HI2iH", 45, 0x800, method, 0, 33, checksum, -1, -1, len(name))
        # Padding, as Android's zipalign writes it, so that the mapped values are aligned.
        padding = -(offset + _LOCAL_HEADER_BYTES + len(name)) % _ALIGNMENT
        extra = struct.pack("<2H2Q3H", 1, 16, size, stored, 0xD935, 2 + padding, _ALIGNMENT) + bytes(padding)
        for piece in [b"PK\3\4" + entry + struct.pack("<H", len(extra)) + name + extra, *pieces]:
            self._file.write(piece)
        place = struct.pack("<4HIi", 28, 0, 0, 0, 0, -1) + name + struct.pack("<2H3Q", 1, 24, size, stored, offset)
        self._directory.append(b"PK\1\2" + struct.pack("<H", 45) + entry + place)

    def finish(self) -> None:
        """Write the list of the arrays, which ends the file."""
        start, count, directory = self._file.tell(), len(self._directory), b"".join(self._directory)
        end = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, len(directory), start)
        locator = struct.pack("<4sIQI", b"PK\6\7", 0, start + len(directory), 1)
        self._file.write(directory + end + locator + struct.pack("<4s2H2h2iH", b"PK\5\6", 0, 0, -1, -1, -1, -1, 0))


class Member(NamedTuple):
    """An array within an .npz file. ``offset`` is where its values start, or None if it is compressed."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    offset: int | None


def list_members(data: Bytes) -> dict[str, Member]:
    """List the arrays of an .npz file from their headers. Raise ValueError if a header does not match the file."""
    members, size = {}, len(data)
    with zipfile.ZipFile(BytesFile(data)) as archive:
        for info in archive.infolist():
            key = info.filename.removesuffix(".npy")
            if key == info.filename:
                continue
            try:
                with archive.open(info) as member:
                    shape, fortran, dtype = read_header(member)
                    header = member.tell()
            except READ_ERRORS as problem:
                if is_system_failure(problem):
                    raise
                raise ValueError(f"the array {key!r} is damaged ({problem})") from None
            stored = info.compress_type == zipfile.ZIP_STORED
            fits = info.file_size <= min(size, info.compress_size) * (1 if stored else MAX_EXPANSION)
            claimed = header + math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and not (fits and claimed == info.file_size and min(shape, default=0) >= 0):
                raise ValueError(f"the array {key!r} claims {claimed:,} bytes, which the file does not hold")
            start = info.header_offset + 30
            start += sum(struct.unpack("<HH", data[start - 4 : start])) + header
            members[key] = Member(info.filename, dtype, shape, fortran, start if stored else None)
    return members


def read_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, order and dtype at the start of .npy data."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def read_member(data: Bytes, member: Member, as_view: bool = False) -> Array:
    """Return an array: a view of the file's bytes if that is wanted and possible, else a checked copy."""
    if not as_view or member.offset is None:
        with zipfile.ZipFile(BytesFile(data)) as archive, archive.open(member.name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    count = math.prod(member.shape)
    flat = np.frombuffer(data[member.offset : member.offset + count * member.dtype.itemsize], member.dtype, count)
    return flat.reshape(member.shape, order="F" if member.fortran else "C")


def read_column(data: Bytes, members: dict[str, Member], key: str, field: Field, rows: int) -> Column:
    """Return a field's rows. Raise ValueError if the arrays do not match the field."""
    values = read_member(data, members[_values_key(key, field)], as_view=True)
    if values.dtype != _stored_dtype(field.dtype):
        raise ValueError(f"the array {key!r} is {values.dtype}, not {field.dtype}")
    if field.dtype in CARRIERS:
        values = values.view(host_dtype(field.dtype))
    if is_dense(field):
        column = Column(field.dtype, values)
        fits = values.shape == (rows, *field.shape)
    else:
        shapes = read_member(data, members[f"{key}@shapes"])
        column = Column(field.dtype, values, shapes)
        fits = shapes.dtype == np.int64 and shapes.shape == (rows, len(field.shape) or 1) and shapes.min() >= 0
        fits = fits and values.shape == (column.offsets[-1],) and column.field == field
    if not fits:
        raise ValueError(f"the array {key!r} does not have {rows:,} rows of {field}")
    return column


def check_stored(file: IO[bytes]) -> None:
    """Check every member's name, and the checksums of uncompressed arrays, which memory-mapping would skip."""
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            with archive.open(info) as member:
                while info.compress_type == zipfile.ZIP_STORED and member.read(1024**2):
                    pass


def checked_indices(indices: Array, rows: int) -> Array:
    """Return a shard's indices, or raise ValueError if they are invalid."""
    if indices.dtype != np.int64 or indices.shape != (rows,) or indices.min(initial=0) < 0:
        raise ValueError(f"it does not have the indices of {rows:,} rows")
    return indices
