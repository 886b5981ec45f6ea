"""The unconverted cells of a delimited text file, an xlsx workbook or a DataFrame."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..cells import to_text
from ..frames import resolve_column_indices
from .delimited import read_delimited
from .workbook import read_workbook

_MAX_BYTE_COUNT = 200_000_000


def read_cells(
    source: Path | pd.DataFrame, required: Sequence[str], optional: Sequence[str], sheet: str | None
) -> tuple[pd.DataFrame, str | None]:
    """Return the cells below the header, and the file type's default decimal mark, if any.

    Raises:
        ColumnNotFoundError: If no header has all of the `required` names.
    """
    if isinstance(source, pd.DataFrame):
        header = [to_text(name) for name in source.columns]
        resolve_column_indices(required, header)
        cells = source.set_axis(header, axis=1)
        has_row_labels = cells.index.is_unique and cells.index.nlevels == 1
        return cells if has_row_labels else cells.reset_index(drop=True), "."
    _check_byte_count(source.stat().st_size)
    content = source.read_bytes()
    if not (zipfile.is_zipfile(source) or source.suffix.lower() in (".xlsx", ".xls")):
        return read_delimited(content, required)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_byte_count(sum(member.file_size for member in archive.infolist()))
            return read_workbook(archive, content, required, optional, sheet), None
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, SyntaxError, TypeError):
        raise ValueError(
            "This is not an xlsx workbook, or it is corrupt or password-protected. Save it as "
            "xlsx or CSV."
        ) from None


def _check_byte_count(byte_count: int) -> None:
    if byte_count > _MAX_BYTE_COUNT:
        raise ValueError(
            f"The file has {byte_count / 1e6:,.0f} MB; the limit is {_MAX_BYTE_COUNT / 1e6:.0f} MB."
        )
