"""Writing the shard files of one commit, in either format."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, BinaryIO

import numpy as np
import xxhash

from isoeval.base.blocks import Block, indices_of, join_blocks
from isoeval.base.columns import Field, is_consecutive
from isoeval.base.errors import DataError
from isoeval.store import npz, parquet
from isoeval.store.files import Folder, writing
from isoeval.store.ranges import BLOCK_BYTES, BlockHashes
from isoeval.store.records import ShardEntry
from isoeval.store.sections import is_private
from isoeval.tensors.batches import extend_schema

Sections = Mapping[str, Sequence[Block]]


def checked_format(name: object) -> str:
    """Return a shard format's name, or raise if it is unknown or pyarrow is missing for it."""
    if name == "parquet":
        parquet.arrow()
    elif name != "npz":
        raise DataError(f"format must be 'npz' or 'parquet', not {name!r}.")
    return str(name)


class ShardFiles:
    """Names and writes the files of one rank in one attempt."""

    def __init__(self, folder: Folder, shard_format: str, suffix: str, compress: bool) -> None:
        self._folder = folder
        self._format = shard_format
        self._suffix = suffix
        self._compress = compress
        self._rows: Counter[str] = Counter()
        self._stems: dict[str, str] = {}

    def write(self, sections: Sections, together: bool) -> list[ShardEntry]:
        """Write each section's rows. In Parquet, sections that are always written ``together`` share one table."""
        tabled = [name for name in sections if self._format == "parquet" and not is_private(name)]
        indices = [indices_of(sections[name]) for name in tabled]
        joined = together and tabled and all(np.array_equal(indices[0], other) for other in indices)
        entries = []
        for names in [tabled] if joined else [[name] for name in tabled]:
            entries += self._write_table({name: sections[name] for name in names})
        for name in [name for name in sections if name not in tabled]:
            entries += self._write_npz(name, sections[name])
        return entries

    def _write_npz(self, section: str, blocks: Sequence[Block]) -> list[ShardEntry]:
        fields = _fields_of(blocks)
        keys = {section: {field: npz.key_for(field) for field in fields}}
        return self._write({section: blocks}, keys, "npz", lambda f: npz.write_npz(f, blocks, fields, self._compress))

    def _write_table(self, sections: Sections) -> list[ShardEntry]:
        blocks = {name: join_blocks(parts) for name, parts in sections.items()}
        keys = parquet.keys_for({name: list(block.columns) for name, block in blocks.items()})
        columns = {keys[name][field]: c for name, block in blocks.items() for field, c in block.columns.items()}
        indices = next(iter(blocks.values())).indices
        return self._write(
            sections, keys, "parquet", lambda f: parquet.write_parquet(f, indices, columns, self._compress)
        )

    def _write(
        self, sections: Sections, keys: dict[str, dict[str, str]], ending: str, write: Callable[[Any], None]
    ) -> list[ShardEntry]:
        first = "outputs" if "outputs" in sections else next(iter(sections))
        indices = indices_of(sections[first])
        name = f"{self._stem(first)}-{self._rows[first]:012d}{self._suffix}.{ending}"
        with writing(self._folder / name), self._folder.files.put(name) as file:
            hashed = _HashedFile(file)
            write(hashed)
        self._rows.update(dict.fromkeys(sections, len(indices)))
        return [
            ShardEntry(
                file=name,
                section=section,
                rows=len(indices),
                start=int(indices[0]) if is_consecutive(indices) else None,
                nbytes=sum(block.nbytes for block in blocks),
                size=hashed.size,
                xxh3=hashed.hasher.hexdigest(),
                fields=_fields_of(blocks),
                keys=keys[section],
                blocks=hashed.blocks.hexdigest() if hashed.size > BLOCK_BYTES else None,
            )
            for section, blocks in sections.items()
        ]

    def _stem(self, section: str) -> str:
        if section not in self._stems:
            # Some file systems take "Outputs" and "outputs" for one name.
            taken = section.lower() in (stem.lower() for stem in self._stems.values())
            plain = re.fullmatch(r"\w{1,64}", section, re.ASCII) and not taken
            digest = xxhash.xxh3_64_hexdigest(section.encode("utf-8", "surrogatepass"))
            self._stems[section] = section if plain else f"section.{digest}"
        return self._stems[section]


def _fields_of(blocks: Sequence[Block]) -> dict[str, Field]:
    empty: dict[str, Field] = {}
    return reduce(lambda known, block: extend_schema(known, block.columns), blocks, empty)


class _HashedFile:
    """A file wrapper that hashes what is written. It cannot seek, so each byte is written once."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.hasher = xxhash.xxh3_128()
        self.blocks = BlockHashes()
        self.size = 0

    def write(self, data: bytes) -> int:
        self.hasher.update(data)
        self.blocks.update(data)
        self.size += len(data)
        return self._file.write(data)

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        self._file.flush()
