"""Excel workbooks. A worksheet is read into memory whole, hence the limits."""

import fnmatch
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gapless.errors import ConfigError, GaplessError, nearest, needs_extra
from gapless.loading.formats.grid import read_grid
from gapless.loading.kinds import fold
from gapless.loading.options import Options
from gapless.loading.spool import Row, Sheet

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_UNPACKED = 200_000_000  # bytes
MAX_CELLS = 10_000_000  # in the rectangle that a worksheet spans
_COLUMN = re.compile(rb'<c r="([A-Z]{1,3})')
_ROW = re.compile(rb'<row r="([0-9]{1,9})"')
_ERROR_CELL = re.compile(rb'<c r="([A-Z0-9]+)"[^<>]* t="e"')
_TOO_LARGE = "Save the worksheet as CSV, which has no such limit."


def read_workbook(path: Path, sheet: Sheet, options: Options) -> None:
    options.refuse("a workbook", "encoding", "delimiter")
    with needs_extra("load", "Loading a workbook"):
        from python_calamine import CalamineError, CalamineWorkbook

    sheet.unit = "row"
    try:
        _inspect(path, sheet)
        with CalamineWorkbook.from_path(path) as book:
            read_grid(_rows(_choose(book, sheet, options.sheet), options), sheet, options)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise GaplessError(
            f"Cannot read {sheet.name} as a workbook: {error}.", hint="Save it as xlsx, with no password."
        ) from None


def _inspect(path: Path, sheet: Sheet) -> None:
    """Look for what calamine does not report: a size that would exhaust memory, and cells that hold errors."""
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
            raise GaplessError(f"{sheet.name} unpacks to over {MAX_UNPACKED // 10**6} MB, the limit.", _TOO_LARGE)
        for name in fnmatch.filter(archive.namelist(), "*/worksheets/*.xml"):
            xml = archive.read(name)
            column = max(set(_COLUMN.findall(xml)), key=_column_number, default=b"")
            row = max(map(int, _ROW.findall(xml)), default=0)
            if _column_number(column) * row > MAX_CELLS:
                raise GaplessError(
                    f"{sheet.name} has a worksheet that reaches to {column.decode()}{row}, "
                    f"past the limit of {MAX_CELLS:,} cells.",
                    hint=f"Delete its unused rows and columns. {_TOO_LARGE}",
                )
            if b' t="e"' in xml and (cell := _ERROR_CELL.search(xml)):
                sheet.warnings.append(
                    f"{sheet.name}: cell {cell[1].decode()} of a worksheet holds an error, such as #DIV/0!. "
                    "Such cells are read as null."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _choose(book: "CalamineWorkbook", sheet: Sheet, wanted: str | None) -> "CalamineSheet":
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    tabs = [tab for tab in book.sheets_metadata if tab.typ == SheetTypeEnum.WorkSheet]
    if wanted is not None:
        names = [tab.name for tab in tabs if fold(tab.name) == fold(wanted)]
        if not names:
            raise ConfigError(f"{sheet.name} has no worksheet {wanted!r}.", hint=nearest(wanted, book.sheet_names))
        return book.get_sheet_by_name(names[0])
    visible = (book.get_sheet_by_name(tab.name) for tab in tabs if tab.visible == SheetVisibleEnum.Visible)
    filled = [worksheet for worksheet in visible if worksheet.start is not None]
    if not filled:
        raise GaplessError(f"{sheet.name} has no visible worksheet with anything on it.")
    tables = [worksheet for worksheet in filled if worksheet.width > 1] or filled  # one column is a page of notes
    if len(tables) > 1:
        listed = ", ".join(repr(worksheet.name) for worksheet in filled)
        raise ConfigError(f"{sheet.name} has several worksheets: {listed}.", hint="Choose one with --sheet.")
    if len(filled) > 1:
        sheet.warnings.append(
            f"{sheet.name}: only the worksheet {tables[0].name!r} is read. Confirm that with --sheet."
        )
    return tables[0]


def _rows(worksheet: "CalamineSheet", options: Options) -> Iterator[Row]:
    if worksheet.start is None:
        return
    for number, row in enumerate(worksheet.iter_rows(), 1):
        if number > (options.skip or 0):
            yield number, [_text(value, options.decimal or ".") for value in row]


def _text(value: object, decimal: str) -> str | None:
    """A cell as it would be typed, since one column can mix real numbers with numbers stored as text."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    return str(value).strip() or None
