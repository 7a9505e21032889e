"""The file that keeps a sweep's finished points: a heading, then a line of JSON for each.

Lines are only ever added, so a kill can damage none but the last.
"""

import dataclasses
import json
import os
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import pydantic

from lpadp.formats.changes import Changes, Number
from lpadp.runtime.errors import InputError
from lpadp.runtime.files import PathLike, check_size, check_writable, reading
from lpadp.study.sweeps.points import Point, SweepSettings

FORMAT = "lpadp-sweep"
VERSION = 1
MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class StoredPoint:
    point: Point
    settings: SweepSettings
    model: str
    """The digest of the model at this point, and of the method if that is the user's own."""
    behaviour: tuple[int, str] | None = None
    """For a model of the user's own code, its `behaviour_digest`."""
    files: dict[str, str | None] = field(default_factory=dict)
    """Those that its functions read, as `files_read_by` gives them."""


_RECORD = pydantic.TypeAdapter(StoredPoint)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _line(record: StoredPoint) -> str:
    text = json.dumps(dataclasses.asdict(record), default=lambda scalar: scalar.item())
    fields = json.loads(text, parse_constant=str)  # JSON has no infinity and no NaN.
    return json.dumps({**fields, "crc32": _checksum(fields)})


def _object(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _record(line: str) -> StoredPoint | None:
    fields = _object(line)
    if fields.pop("crc32", None) != _checksum(fields):
        return None
    try:
        return _RECORD.validate_python(fields)
    except pydantic.ValidationError:
        return None


class SweepStore:
    def __init__(self, path: PathLike) -> None:
        self.path, self._target = path, check_writable(path)
        self.damaged = 0
        """The number of lines that could not be read."""
        self._records = defaultdict[frozenset[tuple[str, Number]], list[StoredPoint]](list)
        if self._target.exists() and self._target.stat().st_size:
            self._read()

    def _read(self) -> None:
        with reading(self.path):
            check_size(self._target, MAX_BYTES)
            text = self._target.read_text(encoding="utf-8-sig", errors="replace")
        heading, *lines = text.strip().split("\n")
        if _object(heading).get("format") != FORMAT:
            raise InputError(
                f"{self.path} does not begin as a sweep's file does, in UTF-8; "
                "move it away, or name another file"
            )
        if (version := _object(heading).get("version")) != VERSION:
            raise InputError(
                f"{self.path} has the format version {version!r}, and this lpadp reads {VERSION}; "
                "upgrade lpadp, or name another file"
            )
        for line in filter(str.strip, lines):
            if record := _record(line):
                self._records[frozenset(record.point.values.items())].append(record)
            elif line != heading:
                self.damaged += 1

    def at(self, values: Changes) -> list[StoredPoint]:
        """The records that the file had for these values, newest first."""
        return self._records[frozenset(values.items())][::-1]

    def add(self, record: StoredPoint) -> None:
        """It is on the disk when this returns."""
        try:
            with open(self._target, "a+b") as file:
                if file.tell() == 0:
                    lead = json.dumps({"format": FORMAT, "version": VERSION}) + "\n"
                else:
                    file.seek(-1, os.SEEK_END)
                    lead = "" if file.read() == b"\n" else "\n"
                file.write(f"{lead}{_line(record)}\n".encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
