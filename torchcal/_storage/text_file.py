"""Reads text in whichever encoding it was saved, so that it can be written back in the same one."""

import codecs
import io
from dataclasses import dataclass
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"\x93NUMPY": "a NumPy array",
}


@dataclass(frozen=True)
class Encoding:
    name: str = "utf-8"
    mark: bytes = b""

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.name, "surrogateescape")


def read_lines(path: Path, encoding: str | None = None) -> tuple[list[str], Encoding]:
    """The file's lines with their own line ends."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist or is not a file.")
    data = path.read_bytes()
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise ValueError(f"{path} is {what}, not a text table. Save it as CSV.")
    found = _encoding_of(data, encoding)
    # Five bytes have no character in Windows-1252. They are carried through as they are.
    errors = "surrogateescape" if found.name == "cp1252" else "strict"
    try:
        text = data[len(found.mark) :].decode(found.name, errors)
    except LookupError:
        raise ValueError(f"--encoding must name a text encoding, such as cp1252, but is {encoding!r}.") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {found.name} text ({error}). Name its encoding with --encoding.") from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text table, or is damaged: it holds NUL bytes. Save it as CSV in UTF-8.")
    return list(io.StringIO(text, newline="")), found


def _encoding_of(data: bytes, declared: str | None) -> Encoding:
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return Encoding(name, mark)
    if declared is not None:
        return Encoding(declared)
    head = data[:4096]
    # Digits and separators in UTF-16 have a zero in every other byte.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 8:
        return Encoding("utf-16-le" if odd > even else "utf-16-be")
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return Encoding("cp1252")
    return Encoding()
