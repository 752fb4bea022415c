"""What calamine does not report of a workbook, found by searching its XML. Any tag may have a namespace's prefix."""

import fnmatch
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

from gapless.errors import GaplessError

MAX_UNPACKED = 200_000_000  # bytes
MAX_CELLS = 10_000_000  # in the rectangle that a worksheet spans
_TOO_LARGE = "Save the worksheet as CSV, which has no such limit."

_COLUMN = re.compile(rb'c r="([A-Z]{1,3})[0-9]')
_ROW = re.compile(rb'row r="([0-9]{1,9})"')
_CELL = rb'c r="([A-Z]{1,3})([0-9]{1,9})"'
_TAG = rb"\s*<(?:\w+:)?"
_FORMULA = _TAG + rb"f\b[^<>]*(?:/>|>[^<]*</[\w:]+>)"
_ERROR = re.compile(_CELL + rb'[^<>]* t="e"')
_NEGATIVE = re.compile(_CELL + rb"[^<>]*>(?:" + _FORMULA + rb")?" + _TAG + rb"v>-")
_STYLED_INTEGER = re.compile(
    _CELL + rb'(?![^<>]* t="[^n])[^<>]* s="(?P<style>[0-9]{1,9})"[^<>]*>' + _TAG + rb"v>(?P<value>[0-9]+)<"
)
_PADDING = re.compile(r'0[0\\" -]+')  # a number format such as 00000 or 000-00-0000
# A formula with no value. The type "str" is left out, since its value may be the empty text.
_NO_VALUE = _CELL + rb'(?![^<>]* t="str")[^<>]*>' + _FORMULA + rb"(?!" + _TAG + rb"v>%b[^<])"


class Address(NamedTuple):
    row: int  # from 1
    column: int  # from 0

    def __str__(self) -> str:
        letters, rest = "", self.column + 1
        while rest:
            rest, letter = divmod(rest - 1, 26)
            letters = chr(ord("A") + letter) + letters
        return f"{letters}{self.row}"


def check_size(archive: ZipFile, name: str) -> None:
    """Refuse a workbook that would exhaust memory."""
    if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
        raise GaplessError(f"{name} unpacks to over {MAX_UNPACKED // 10**6} MB, the limit.", _TOO_LARGE)
    for part in fnmatch.filter(archive.namelist(), "*/worksheets/*.xml"):
        xml = archive.read(part)
        corner = Address(
            max(map(int, _ROW.findall(xml)), default=0), max(map(_column, set(_COLUMN.findall(xml))), default=0)
        )
        if (corner.column + 1) * corner.row > MAX_CELLS:
            raise GaplessError(
                f"{name} has a worksheet that reaches to {corner}, past the limit of {MAX_CELLS:,} cells.",
                hint=f"Delete its unused rows and columns. {_TOO_LARGE}",
            )


class WorksheetXml:
    def __init__(self, archive: ZipFile, worksheet: str) -> None:
        self._archive, self._worksheet = archive, worksheet

    def errors(self) -> Iterator[Address]:
        return self._find(_ERROR) if b' t="e"' in self._xml else iter(())

    def uncalculated_formulas(self) -> Iterator[Address]:
        """Programs that cannot calculate write no value, or else write 0 and ask for a calculation on opening."""
        if b"<f" not in self._xml and b":f" not in self._xml:
            return iter(())
        asks = any(each.get("fullCalcOnLoad") in ("1", "true") for each in self._workbook.iterfind("{*}calcPr"))
        return self._find(re.compile(_NO_VALUE % (b"(?!0<)" if asks else b"")))

    def padded_numbers(self) -> Iterator[Address]:
        """Such as the postal code 601, which the format 00000 shows as 00601."""
        styles = ElementTree.fromstring(self._read("xl/styles.xml") or b"<none/>")
        formats = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
        digits = {
            number: code.count("0")
            for number, style in enumerate(styles.iterfind("{*}cellXfs/*"))
            if _PADDING.fullmatch(code := formats.get(style.get("numFmtId"), ""))
        }
        for found in _STYLED_INTEGER.finditer(self._xml) if digits else ():
            if len(found["value"]) < digits.get(int(found["style"]), 0):
                yield Address(int(found[2]), _column(found[1]))

    @cached_property
    def negative_numbers(self) -> set[Address]:
        return set(self._find(_NEGATIVE))

    def _find(self, pattern: re.Pattern[bytes]) -> Iterator[Address]:
        return (Address(int(found[2]), _column(found[1])) for found in pattern.finditer(self._xml))

    @cached_property
    def _workbook(self) -> ElementTree.Element:
        return ElementTree.fromstring(self._read("xl/workbook.xml"))

    @cached_property
    def _xml(self) -> bytes:
        """The workbook gives each worksheet a link, and a file of links says which part that leads to."""
        links = ElementTree.fromstring(self._read("xl/_rels/workbook.xml.rels"))
        parts = {link.get("Id"): link.get("Target", "") for link in links}
        for sheet in self._workbook.iterfind("{*}sheets/{*}sheet"):
            for attribute, link in sheet.items():
                if attribute.endswith("}id") and sheet.get("name") == self._worksheet:
                    return self._read("xl/" + parts.get(link, "").removeprefix("/").removeprefix("xl/"))
        return b""

    def _read(self, part: str) -> bytes:
        names = [name for name in self._archive.namelist() if name.replace("\\", "/").lower() == part.lower()]
        return self._archive.read(names[0]) if names else b""


def _column(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1
