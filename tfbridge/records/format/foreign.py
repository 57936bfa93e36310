"""What a file is that does not start with a record's header, judged by its first bytes."""

from __future__ import annotations

import re
import struct

from tfbridge.errors import CorruptRecordError, ForeignFile, describe_record
from tfbridge.records.format import framing

_CONVERT = "Convert it to TFRecord"
_STORE_IMAGES = "Store images in records with RecordWriter"
_MAX_BLOCK = 1 << 24

# What a failed download leaves in a shard's place. That is damage, unlike the other kinds.
_STAND_INS = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": (
        "an HTML or XML page, perhaps from a failed download. Download it again"
    ),
}
_KINDS = {
    **_STAND_INS,
    rb"\x83\xafp\xd1\r\x88J\?": f"an ArrayRecord or Riegeli file. {_CONVERT}",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"PAR1": f"a Parquet file. {_CONVERT}",
    rb"ARROW1|FEA1|\xff{4}.{3}\0.\0{3}": f"an Arrow file. {_CONVERT}",
    rb"Obj\x01": f"an Avro file. {_CONVERT}",
    rb"ORC[\0-\x1f]": f"an ORC file. {_CONVERT}",
    rb"SEQ[\x04-\x06]": f"a Hadoop SequenceFile. {_CONVERT}",
    rb"\x89HDF\r\n": f"an HDF5 file. {_CONVERT}",
    rb"SQLite format 3": f"an SQLite database. {_CONVERT}",
    rb".{16}\xde\xc0\xef\xbe": f"an LMDB database. {_CONVERT}",
    rb"\x0a\x23\xd7\xce": f"MXNet's RecordIO. {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy .npy file. {_CONVERT}",
    rb"PK\x03\x04.{26}[ -~]+\.npy": f"a NumPy .npz file. {_CONVERT}",
    rb"PK\x03\x04.{26}[ -~]+/data\.pkl": f"a file of torch.save. {_CONVERT}",
    rb'.{4}\0{4}\{"[ -~]+"(dtype|format)"': f"a safetensors file. {_CONVERT}",
    rb"\x80[\x04\x05]\x95|\x80[\x02-\x05]([\]}](q\0|\x94)|c[\w.]+\n|\x8a\nl)": (
        f"a pickle. {_CONVERT}"
    ),
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Unpack it",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": "a 7z or RAR archive. Unpack it",
    rb"\x1f\x8b\x08": "gzip data that was compressed again. Decompress it once",
    rb"BZh": "bzip2 data. Decompress it",
    rb"\xfd7zXZ\0": "xz data. Decompress it",
    rb"\x28\xb5\x2f\xfd": "Zstandard data. Decompress it",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18|LZ4Block": "LZ4 data. Decompress it",
    rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0": "Snappy data. Decompress it",
    rb"\xff\xd8\xff": f"a JPEG image. {_STORE_IMAGES}",
    rb"\x89PNG": f"a PNG image. {_STORE_IMAGES}",
    rb"GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*": f"a GIF, WebP or TIFF image. {_STORE_IMAGES}",
    rb"RIFF.{4}(WAVE|AVI )|fLaC|OggS|.{4}ftyp": f"sound or video. {_CONVERT}",
    rb"%PDF-": "a PDF document. Remove it",
}


def refuse(path: str, head: bytes) -> None:
    """Raise if the bytes, which are no record header, are recognisably something else."""
    if not _is_near_header(head) and (seeming := _seeming(head)):
        error = CorruptRecordError if seeming in _STAND_INS.values() else ForeignFile
        raise error(
            f"{describe_record(path, 0, 0)}: expected a TFRecord file, found what seems to be "
            f"{seeming}, "
            "or name only the shards with a glob."
        )


def binary_kind(head: bytes) -> str:
    """Return what a file is and what to do, for tools that read text; or "" if it is unknown.

    Text can start with the same few letters, so ask only once the file has failed as text.
    """
    kind = _by_magic_number(head)
    if kind is None or kind in _STAND_INS.values():
        return ""
    kind = kind.replace(_CONVERT, "Load it in Python and give its rows to write_records")
    return kind.replace(_STORE_IMAGES, "Give folders of images to `tfbridge images`")


def unknown_start(head: bytes) -> str | None:
    """What to say of a bad first header, unless it is plainly one that was damaged."""
    if _is_near_header(head):
        return None
    harm = "truncated" if len(head) < framing.HEADER.size else "damaged"
    return (
        f"it does not start with a record's header, so it is either no TFRecord file or {harm} "
        "at its start. Name only the shards with a glob, or copy the file again."
    )


def _is_near_header(head: bytes) -> bool:
    """Whether the CRC fits the lower half of the length, so that only the upper is damaged."""
    return framing.starts_with_header(head[:4] + bytes(4) + head[8:12])


def _by_magic_number(head: bytes) -> str | None:
    return next((kind for start, kind in _KINDS.items() if re.match(start, head, re.DOTALL)), None)


def _seeming(head: bytes) -> str | None:
    if kind := _by_magic_number(head):
        return kind
    if len(head) > 8 and _is_text(head):
        return f"text, starting {head[:24]!r}. Remove it"
    return _compressed_blocks(head) if len(head) > framing.HEADER.size else None


def _is_text(head: bytes) -> bool:
    has_utf16_mark = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return has_utf16_mark or all(byte >= 0x20 or byte in b"\t\r\n" for byte in head)


def _compressed_blocks(head: bytes) -> str | None:
    """TensorFlow's and Hadoop's blocks have no magic number, but start with sizes that agree."""
    first, second = struct.unpack_from(">II", head)
    if _snappy_size(head[4:], first):
        return (
            'records with TensorFlow\'s compression_type="SNAPPY". Write them again with "GZIP" '
            "or none"
        )
    if 0 < second <= first + first // 6 + 32 and first <= _MAX_BLOCK:
        advice = "Write it again with gzip or no codec"
        if 0 < _snappy_size(head[8:], second) <= first:
            return f"Snappy data from Hadoop or Spark. {advice}"
        if second >= first // 255 and head[8] >> 4:  # A block of LZ4 opens with literal bytes.
            return f"LZ4 data from Hadoop or Spark. {advice}"
    return None


def _snappy_size(block: bytes, stored: int) -> int:
    """The size that a Snappy block of `stored` bytes would inflate to, or 0 if this is none."""
    size = 0
    for at, byte in enumerate(block[:4]):
        size |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            opens_with_literal = block[at + 1] & 3 == 0
            is_possible = size // 22 < stored <= size + size // 6 + 32 and size <= _MAX_BLOCK
            return size * (opens_with_literal and is_possible)
    return 0
