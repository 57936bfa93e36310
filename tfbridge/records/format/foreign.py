"""Recognising a file that is no TFRecord file from its first bytes, to say what to do with it."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from tfbridge.errors import CorruptRecordError, ForeignFile, describe_record
from tfbridge.records.format import framing

_MAX_BLOCK_BYTES = 1 << 24
_MAX_SNAPPY_RATIO = 22
_MAX_LZ4_RATIO = 255
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class _Advice(NamedTuple):
    """What to do with a file: if it was given as a shard, and if to a tool that reads text."""

    for_records: str
    for_text: str


_CONVERT = _Advice("Convert it to TFRecord", "Load it in Python and give its rows to write_records")
_STORE_IMAGES = _Advice(
    "Store images in records with RecordWriter", "Give folders of images to `tfbridge images`"
)
_UNPACK = _Advice("Unpack it", "Unpack it")
_DECOMPRESS = _Advice("Decompress it", "Decompress it")
_DECOMPRESS_ONCE = _Advice("Decompress it once", "Decompress it once")
_REMOVE = _Advice("Remove it", "Remove it")

# What a failed download leaves in a shard's place. That counts as damage, unlike other formats.
_FAILED_DOWNLOADS = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": (
        "an HTML or XML page, perhaps from a failed download. Download it again"
    ),
}
# A pattern for the first bytes, what the file then is, and the advice. The first match counts.
_FORMATS = [
    (rb"\x83\xafp\xd1\r\x88J\?", "an ArrayRecord or Riegeli file", _CONVERT),
    (rb".{257}ustar[\0 ]", "a tar archive", _UNPACK),
    (rb"PAR1", "a Parquet file", _CONVERT),
    (rb"ARROW1|FEA1|\xff{4}.{3}\0.\0{3}", "an Arrow file", _CONVERT),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"ORC[\0-\x1f]", "an ORC file", _CONVERT),
    (rb"SEQ[\x04-\x06]", "a Hadoop SequenceFile", _CONVERT),
    (rb"\x89HDF\r\n", "an HDF5 file", _CONVERT),
    (rb"SQLite format 3", "an SQLite database", _CONVERT),
    (rb".{16}\xde\xc0\xef\xbe", "an LMDB database", _CONVERT),
    (rb"\x0a\x23\xd7\xce", "MXNet's RecordIO", _CONVERT),
    (rb"\x93NUMPY", "a NumPy .npy file", _CONVERT),
    (rb"PK\x03\x04.{26}[ -~]+\.npy", "a NumPy .npz file", _CONVERT),
    (rb"PK\x03\x04.{26}[ -~]+/data\.pkl", "a file of torch.save", _CONVERT),
    (rb'.{4}\0{4}\{"[ -~]+"(dtype|format)"', "a safetensors file", _CONVERT),
    (
        rb"\x80[\x04\x05]\x95|\x80[\x02-\x05]([\]}](q\0|\x94)|c[\w.]+\n|\x8a\nl)",
        "a pickle",
        _CONVERT,
    ),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "a 7z or RAR archive", _UNPACK),
    (rb"\x1f\x8b\x08", "gzip data that was compressed again", _DECOMPRESS_ONCE),
    (rb"BZh", "bzip2 data", _DECOMPRESS),
    (rb"\xfd7zXZ\0", "xz data", _DECOMPRESS),
    (rb"\x28\xb5\x2f\xfd", "Zstandard data", _DECOMPRESS),
    (rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18|LZ4Block", "LZ4 data", _DECOMPRESS),
    (rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0", "Snappy data", _DECOMPRESS),
    (rb"\xff\xd8\xff", "a JPEG image", _STORE_IMAGES),
    (rb"\x89PNG", "a PNG image", _STORE_IMAGES),
    (rb"GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*", "a GIF, WebP or TIFF image", _STORE_IMAGES),
    (rb"RIFF.{4}(WAVE|AVI )|fLaC|OggS|.{4}ftyp", "sound or video", _CONVERT),
    (rb"%PDF-", "a PDF document", _REMOVE),
]


def refuse_foreign_file(path: str, head: bytes) -> None:
    """Raise if a file's first bytes, which are no valid header, are recognisably something else."""
    if _is_damaged_header(head):
        return
    if description := _describe_failed_download(head):
        raise CorruptRecordError(_refusal_message(path, description))
    if description := _describe_other_format(head):
        raise ForeignFile(_refusal_message(path, description))


def describe_binary_file(head: bytes) -> str:
    """Return what a file is and what to do, for tools that read text; or "" if it is unknown.

    Text can start with the same few letters, so ask only once the file has failed as text.
    """
    known = _find_format(head)
    if known is None or _describe_failed_download(head):
        return ""
    name, advice = known
    return f"{name}. {advice.for_text}"


def describe_bad_start(head: bytes) -> str | None:
    """Describe a file whose first header is invalid. Return None if that is plainly damage."""
    if _is_damaged_header(head):
        return None
    harm = "truncated" if len(head) < framing.HEADER.size else "damaged"
    return (
        f"it does not start with a record's header, so it is either no TFRecord file or {harm} "
        "at its start. Name only the shards with a glob, or copy the file again."
    )


def _refusal_message(path: str, description: str) -> str:
    return (
        f"{describe_record(path, 0, 0)}: expected a TFRecord file, found what seems to be "
        f"{description}, or name only the shards with a glob."
    )


def _is_damaged_header(head: bytes) -> bool:
    """Return whether the CRC fits the length's lower half, so that only the upper is damaged."""
    lower_half = head[:4]
    crc = head[8:12]
    return framing.starts_with_header(lower_half + bytes(4) + crc)


def _describe_failed_download(head: bytes) -> str | None:
    for pattern, description in _FAILED_DOWNLOADS.items():
        if re.match(pattern, head, re.DOTALL):
            return description
    return None


def _find_format(head: bytes) -> tuple[str, _Advice] | None:
    for pattern, name, advice in _FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return name, advice
    return None


def _describe_other_format(head: bytes) -> str | None:
    """Return what a file seems to be and what to do with it, or None if it is unknown."""
    if known := _find_format(head):
        name, advice = known
        return f"{name}. {advice.for_records}"
    if len(head) > 8 and _is_text(head):
        return f"text, starting {head[:24]!r}. Remove it"
    if len(head) > framing.HEADER.size:
        return _describe_compressed_blocks(head)
    return None


def _is_text(head: bytes) -> bool:
    if head.startswith(_UTF16_MARKS):
        return True
    return all(byte >= ord(" ") or byte in b"\t\r\n" for byte in head)


def _describe_compressed_blocks(head: bytes) -> str | None:
    """Recognise TensorFlow's and Hadoop's compressed blocks, which have no magic number.

    They start with sizes that agree: TensorFlow's with the block's compressed size, and Hadoop's
    with its uncompressed size and then its compressed one.
    """
    (compressed_size,) = struct.unpack_from(">I", head)
    if _snappy_size(head[4:], compressed_size):
        return (
            'records with TensorFlow\'s compression_type="SNAPPY". Write them again with "GZIP" '
            "or none"
        )
    size, compressed_size = struct.unpack_from(">II", head)
    if not (0 < compressed_size <= _max_compressed_size(size) and size <= _MAX_BLOCK_BYTES):
        return None
    block = head[8:]
    advice = "Write it again with gzip or no codec"
    if 0 < _snappy_size(block, compressed_size) <= size:
        return f"Snappy data from Hadoop or Spark. {advice}"
    num_literals = block[0] >> 4  # A block of LZ4 opens with literal bytes.
    if compressed_size >= size // _MAX_LZ4_RATIO and num_literals:
        return f"LZ4 data from Hadoop or Spark. {advice}"
    return None


def _snappy_size(block: bytes, compressed_size: int) -> int:
    """Return the uncompressed size of a Snappy block, or 0 if these bytes cannot start one."""
    size = 0
    for index, byte in enumerate(block[:4]):  # The size is a varint.
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    else:
        return 0
    opens_with_literal = block[index + 1] & 3 == 0
    sizes_agree = size // _MAX_SNAPPY_RATIO < compressed_size <= _max_compressed_size(size)
    if opens_with_literal and sizes_agree and size <= _MAX_BLOCK_BYTES:
        return size
    return 0


def _max_compressed_size(size: int) -> int:
    """Return the most that Snappy makes of so many bytes."""
    return size + size // 6 + 32
