"""What can be known of a `torch.save` archive without torch."""

from __future__ import annotations

import io
import zipfile

# The storage class by which an archive records each dtype. Newer dtypes have none.
STORAGE_CLASSES = {
    "bfloat16": "BFloat16Storage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "uint8": "ByteStorage",
}


def open_archive(data: bytes) -> zipfile.ZipFile:
    """Raises unless the members take no more room than the archive, as those of torch do."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("its archive is compressed")
    if sum(max(member.file_size, member.compress_size) for member in members) > len(data):
        raise ValueError("its archive's members are larger than the archive")
    for member in members:
        if not member.CRC:
            # torch.serialization.set_crc32_options(False) writes zeros.
            del member.CRC
    return archive
