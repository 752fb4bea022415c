"""Excel workbooks. A worksheet is read into memory whole, hence the limits."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator
from datetime import date, time, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from xml.etree.ElementTree import ParseError

from gapless.errors import ConfigError, GaplessError, nearest, needs_extra
from gapless.loading.formats.grid import Header, read_grid
from gapless.loading.formats.workbook_xml import Address, WorksheetXml, check_size
from gapless.loading.kinds import fold
from gapless.loading.options import Options
from gapless.loading.spool import Cell, File, Row
from gapless.loading.warnings import named

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

# Each completes a sentence that starts with a cell.
_DOUBTS = {
    "error": "holds an error, such as #DIV/0!. Such cells are read as null",
    "formula": "holds a formula that was never calculated, so it is read as 0 or null. "
    "Open the workbook in a spreadsheet program and save it",
    "merged": "is merged with others. Only the first of them has the value, and the rest are null",
    "long": "is a number of over 15 digits, which is more than a workbook keeps. Store it as text, "
    "or confirm that it may be rounded with --type",
    "padded": "is shown with zeros in front, which are not part of its value. Store it as text, "
    "or confirm that they may be dropped with --type",
    "negative date": "is a date before 1900 or a negative time, which a workbook cannot show. It is read as null",
    "early date": "is read as a date in the first weeks of 1900. If it is a duration, give it the format [h]:mm:ss",
}


def read_workbook(path: Path, file: File, options: Options) -> None:
    options.refuse("a workbook", "encoding", "delimiter", "quote", "escape")
    with needs_extra("load", "Loading a workbook"):
        from python_calamine import CalamineError, CalamineWorkbook

    file.unit, file.stores_numbers = "row", True
    try:
        with zipfile.ZipFile(path) as archive, TemporaryDirectory(prefix="gapless-load-") as folder:
            check_size(archive, file.name)
            with CalamineWorkbook.from_path(_repacked(archive, Path(folder, "input.xlsx"))) as book:
                worksheet = _choose(book, file, options.sheet)
                cells = _Cells(worksheet, WorksheetXml(archive, worksheet.name))
                cells.warn(read_grid(cells.rows(options.skip or 0), file, options), file, options)
    except (CalamineError, zipfile.BadZipFile, ParseError) as error:
        raise GaplessError(
            f"Cannot read {file.name} as a workbook: {error}.", hint="Save it as xlsx, with no password."
        ) from None


def _repacked(archive: zipfile.ZipFile, path: Path) -> Path:
    """A zip file describes each part twice. calamine refuses one whose descriptions differ, and spreadsheets do not."""
    with zipfile.ZipFile(path, "w") as copy:
        for name in dict.fromkeys(archive.namelist()):
            copy.writestr(name, archive.read(name))
    return path


def _choose(book: "CalamineWorkbook", file: File, wanted: str | None) -> "CalamineSheet":
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    tabs = [tab for tab in book.sheets_metadata if tab.typ == SheetTypeEnum.WorkSheet]
    if wanted is not None:
        names = [tab.name for tab in tabs if fold(tab.name) == fold(wanted)]
        if not names:
            raise ConfigError(f"{file.name} has no worksheet {wanted!r}.", hint=nearest(wanted, book.sheet_names))
        return book.get_sheet_by_name(names[0])
    visible = (book.get_sheet_by_name(tab.name) for tab in tabs if tab.visible == SheetVisibleEnum.Visible)
    filled = [worksheet for worksheet in visible if worksheet.start is not None]
    if not filled:
        raise GaplessError(f"{file.name} has no visible worksheet with anything on it.")
    tables = [worksheet for worksheet in filled if worksheet.width > 1] or filled  # one column is a page of notes
    if len(tables) > 1:
        listed = ", ".join(repr(worksheet.name) for worksheet in filled)
        raise ConfigError(f"{file.name} has several worksheets: {listed}.", hint="Choose one with --sheet.")
    if len(filled) > 1:
        file.warn("sheet", f"{file.name}: only the worksheet {tables[0].name!r} is read. Confirm that with --sheet.")
    return tables[0]


class _Cells:
    """A worksheet's cells, and those among them whose values may not be what their author saw."""

    def __init__(self, worksheet: "CalamineSheet", xml: WorksheetXml) -> None:
        self._worksheet, self._xml = worksheet, xml
        self._left = worksheet.start[1] if worksheet.start else 0  # the rows that calamine gives begin at this column
        self._doubts: defaultdict[str, dict[int, int]] = defaultdict(dict)  # for each column, its last such row

    def rows(self, skip: int) -> Iterator[Row]:
        if self._worksheet.start is None:
            return
        for number, row in enumerate(self._worksheet.iter_rows(), 1):
            if number > skip:
                yield number, [self._cell(value, number, column) for column, value in enumerate(row, self._left)]

    def warn(self, header: Header, file: File, options: Options) -> None:
        self._note("error", self._xml.errors())
        self._note("formula", self._xml.uncalculated_formulas())
        self._note("padded", self._xml.padded_numbers())
        merged = self._worksheet.merged_cell_ranges or ()
        self._note("merged", (Address(top + 1, left) for (top, left), _ in merged))
        names = {column: name for column, name in enumerate(header.names, self._left) if name}
        above = max(header.line, options.skip or 0)
        for doubt, rows in self._doubts.items():
            cells = [Address(row, column) for column, row in sorted(rows.items()) if row > above and column in names]
            if doubt in ("long", "padded"):
                cells = [cell for cell in cells if fold(names[cell.column]) not in options.types]
            if cells:
                columns = named("column", (names[cell.column] for cell in cells))
                file.warn(doubt, f"{file.name}: cell {cells[0]} {_DOUBTS[doubt]}. There are such cells in {columns}.")

    def _note(self, doubt: str, cells: Iterator[Address]) -> None:
        rows = self._doubts[doubt]
        for row, column in cells:
            rows[column] = max(row, rows.get(column, 0))

    def _cell(self, value: object, row: int, column: int) -> Cell:
        if isinstance(value, str):
            return value.strip() or None
        if isinstance(value, float) or type(value) is int:  # a bool is an int too
            if abs(value) >= 1e15:
                self._doubts["long"][column] = row
            text = repr(value).removesuffix(".0")
            return text.encode() if "." in text else text
        if isinstance(value, date):
            if (value.year, value.month) < (1900, 3):
                self._doubts["early date"][column] = row
            return str(value)
        if isinstance(value, timedelta):
            return _duration(value)
        if value == time() and Address(row, column) in self._xml.negative_numbers:  # calamine gives midnight for these
            self._doubts["negative date"][column] = row
            return None
        return str(value).lower()  # a boolean, or a time of day


def _duration(length: timedelta) -> str:
    """As a spreadsheet shows it: 37:30:00."""
    minutes, seconds = divmod(abs(length) // timedelta(seconds=1), 60)
    fraction = f".{abs(length).microseconds:06}".rstrip("0.")
    sign = "-" if length < timedelta() else ""
    return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}{fraction}"
