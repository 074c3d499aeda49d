"""Mapping a file into memory."""

import errno
import mmap


def map_file(descriptor: int, length: int = 0, offset: int = 0) -> memoryview:
    """Memory-map a file read-only. A length of 0 maps the whole file."""
    try:
        return memoryview(mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
    # A FUSE mount with direct I/O has no shared mappings, but has private ones.
    return memoryview(mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=offset)).toreadonly()
