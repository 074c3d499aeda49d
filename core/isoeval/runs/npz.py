"""Shards as .npz files, which plain ``numpy.load`` opens."""

from __future__ import annotations

import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from isoeval.errors import is_system_failure
from isoeval.host import CARRIERS, Array, host_dtype
from isoeval.tensors.blocks import Block
from isoeval.tensors.columns import TEXT_DTYPES, Column, Field, is_dense
from isoeval.tensors.slabs import stretches_of

INDEX_KEY = "@index"

# Deflate cannot pack more than this many bytes into one.
MAX_EXPANSION = 1032
_ALIGNMENT = 64
# Without the name, and with the field for 64-bit sizes.
_LOCAL_HEADER_BYTES = 30 + 20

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
    rows = sum(len(block.indices) for block in blocks)
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", method, compresslevel=1 if compress else None) as archive:
        for name, field in fields.items():
            columns = [block.columns[name] for block in blocks]
            values = [column.values for column in columns]
            shape = (rows, *field.shape) if is_dense(field) else (sum(part.size for part in values),)
            _write_member(
                archive, file.tell(), _values_key(key_for(name), field), _stored_dtype(field.dtype), shape, values
            )
            if not is_dense(field):
                shapes = [column.row_shapes() for column in columns]
                _write_member(
                    archive, file.tell(), f"{key_for(name)}@shapes", shapes[0].dtype, (rows, shapes[0].shape[1]), shapes
                )
        indices = [block.indices.astype(np.int64, copy=False) for block in blocks]  # int32 with NumPy 1 on Windows.
        _write_member(archive, file.tell(), INDEX_KEY, np.dtype(np.int64), (rows,), indices)


def _write_member(
    archive: zipfile.ZipFile,
    offset: int,
    key: str,
    dtype: np.dtype[Any],
    shape: tuple[Any, ...],
    parts: Sequence[Array],
) -> None:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    # Few and large, since after each call this thread has to wait for the interpreter's lock.
    pieces = [header.getbuffer(), *(stretch.data for stretch in stretches_of(parts))]
    info = zipfile.ZipInfo(f"{key}.npy")
    is_stored = archive.compression == zipfile.ZIP_STORED
    if is_stored:  # An extra field of padding, as Android's zipalign writes it, so that the mapped values are aligned.
        padding = -(offset + _LOCAL_HEADER_BYTES + len(info.filename.encode()) + 6) % _ALIGNMENT
        info.extra = struct.pack("<HHH", 0xD935, 2 + padding, _ALIGNMENT) + bytes(padding)
    with archive.open(info if is_stored else info.filename, "w", force_zip64=True) as member:
        for piece in pieces:
            member.write(piece)


class Member(NamedTuple):
    """An array within an .npz file. ``offset`` is where its values start, or None if it is compressed."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    offset: int | None


def list_members(file: IO[bytes]) -> dict[str, Member]:
    """List the arrays of an .npz file from their headers. Raise ValueError if a header does not match the file."""
    members = {}
    size = file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file) as archive:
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
            file.seek(info.header_offset + 26)
            start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))) + header
            members[key] = Member(info.filename, dtype, shape, fortran, start if stored else None)
    return members


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, order and dtype at the start of .npy data."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def read_member(file: IO[bytes], member: Member, mapped: Any = None) -> Array:
    """Return an array: a view of the mapped file if one is given and that is possible, else a checked copy."""
    if mapped is None or member.offset is None:
        with zipfile.ZipFile(file) as archive, archive.open(member.name) as data:
            return np.lib.format.read_array(data, allow_pickle=False)
    flat = np.frombuffer(mapped, member.dtype, math.prod(member.shape), member.offset)
    return flat.reshape(member.shape, order="F" if member.fortran else "C")


def read_column(file: IO[bytes], mapped: Any, members: dict[str, Member], key: str, field: Field, rows: int) -> Column:
    """Return a field's rows. Raise ValueError if the arrays do not match the field."""
    values = read_member(file, members[_values_key(key, field)], mapped)
    if values.dtype != _stored_dtype(field.dtype):
        raise ValueError(f"the array {key!r} is {values.dtype}, not {field.dtype}")
    if field.dtype in CARRIERS:
        values = values.view(host_dtype(field.dtype))
    if is_dense(field):
        column = Column(field.dtype, values)
        fits = values.shape == (rows, *field.shape)
    else:
        shapes = read_member(file, members[f"{key}@shapes"])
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
