"""A sortable table view of column data, which formats only the visible cells."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QHeaderView, QTableView

from ..io.tables import format_cell
from .controls import NO_CLICK_FOCUS

_COLUMN_TITLES = {
    "me": "ME",
    "mae": "MAE",
    "mse": "MSE",
    "rmse": "RMSE",
    "psnr": "PSNR",
    "ici": "Intimacy",
    "icc": "Contrast",
    "weighted_ici": "Weighted intimacy",
    "mean_dice": "Dice",
    "ari": "ARI",
    "mL": "mL",
}
_Role = Qt.ItemDataRole
_ROOT_INDEX = QModelIndex()


def get_column_title(name: str) -> str:
    """Return the display title of the column `name`."""
    return _COLUMN_TITLES.get(name, name[:1].upper() + name[1:])


class _TableModel(QAbstractTableModel):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.columns: list[Sequence[Any]] = []
        self.colors: Sequence[str] = ()
        self.row_order = np.arange(0)
        self.sort_state: tuple[int, Qt.SortOrder] = (-1, Qt.SortOrder.AscendingOrder)
        self.edit_handlers: dict[str, Callable[[int, str], None]] = {}

    def rowCount(self, parent: QModelIndex = _ROOT_INDEX) -> int:
        return len(self.row_order)

    def columnCount(self, parent: QModelIndex = _ROOT_INDEX) -> int:
        return len(self.names)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole
    ) -> Any:
        is_column_title = (
            role == _Role.DisplayRole and orientation == Qt.Orientation.Horizontal
        )
        return get_column_title(self.names[section]) if is_column_title else None

    def data(self, index: QModelIndex, role: int = _Role.DisplayRole) -> Any:
        if role in (_Role.DisplayRole, _Role.EditRole):
            return format_cell(
                self.columns[index.column()][self.row_order[index.row()]]
            )
        if role == _Role.TextAlignmentRole:
            is_text = isinstance(self.columns[index.column()][0], str)
            alignment = (
                Qt.AlignmentFlag.AlignLeft if is_text else Qt.AlignmentFlag.AlignRight
            )
            return alignment | Qt.AlignmentFlag.AlignVCenter
        if role == _Role.DecorationRole and index.column() == 0 and self.colors:
            return QColor(self.colors[self.row_order[index.row()]])
        return None

    def flags(self, index: QModelIndex) -> Qt.ItemFlag:
        flags = super().flags(index)
        editable = index.isValid() and self.names[index.column()] in self.edit_handlers
        return flags | Qt.ItemFlag.ItemIsEditable if editable else flags

    def setData(
        self, index: QModelIndex, value: Any, role: int = _Role.EditRole
    ) -> bool:
        if value != self.data(index):
            self.edit_handlers[self.names[index.column()]](
                int(self.row_order[index.row()]), value
            )
        return True

    def sort(
        self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder
    ) -> None:
        self.beginResetModel()
        self.sort_state = (column, order)
        self.row_order = np.arange(len(self.columns[0]) if self.columns else 0)
        if 0 <= column < len(self.columns):
            values = np.asarray(self.columns[column])
            is_blank = values == "" if values.dtype.kind == "U" else values != values
            self.row_order = np.argsort(values, kind="stable")
            if order == Qt.SortOrder.DescendingOrder:
                self.row_order = self.row_order[::-1]
            self.row_order = self.row_order[
                np.argsort(is_blank[self.row_order], kind="stable")
            ]
        self.endResetModel()


class Table(QTableView):
    """A table whose row indices refer to the source columns, whatever the sorting."""

    def __init__(self, sortable: bool = True) -> None:
        super().__init__()
        self._model = _TableModel()
        self.edit_handlers = self._model.edit_handlers
        self.setModel(self._model)
        self.setSelectionBehavior(self.SelectionBehavior.SelectRows)
        self.setSelectionMode(self.SelectionMode.SingleSelection)
        self.setWordWrap(False)
        self.setFocusPolicy(NO_CLICK_FOCUS)
        self.setShowGrid(False)
        self.setMinimumHeight(50)
        self.setStyleSheet("QHeaderView::section { padding: 1px 4px }")
        row_header, column_header = self._get_headers()
        row_header.hide()
        row_header.setMinimumSectionSize(8)
        row_header.setDefaultSectionSize(self.fontMetrics().height() + 3)
        column_header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        column_header.setHighlightSections(False)
        self.setSortingEnabled(sortable)

    def _get_headers(self) -> tuple[QHeaderView, QHeaderView]:
        row_header, column_header = self.verticalHeader(), self.horizontalHeader()
        assert row_header is not None
        assert column_header is not None
        return row_header, column_header

    @property
    def columns(self) -> dict[str, Sequence[Any]]:
        return dict(zip(self._model.names, self._model.columns, strict=True))

    def set_columns(
        self, columns: Mapping[Any, Any] | Any, colors: Sequence[str] = ()
    ) -> None:
        """Show `columns`, a dict or a DataFrame, with one of `colors` on each row."""
        model = self._model
        model.names = [str(name) for name in columns]
        model.columns = [list(columns[name]) for name in columns]
        model.colors = colors
        model.sort(*model.sort_state)
        get_text_width = self.fontMetrics().horizontalAdvance
        for i, (name, values) in enumerate(self.columns.items()):
            texts = [format_cell(v) for v in values[:: len(values) // 16 + 1]]
            width = (
                max(map(get_text_width, [get_column_title(name) + " ", *texts])) + 14
            )
            self.setColumnWidth(i, min(width, 220) + 22 * (i == 0 and bool(colors)))

    def stretch_last_column(self) -> None:
        self._get_headers()[1].setStretchLastSection(True)

    def update_column(self, name: str, values: Sequence[Any]) -> None:
        """Replace the column `name` of an unsorted table, without a model reset."""
        model, i = self._model, self._model.names.index(name)
        model.columns[i] = values
        model.dataChanged.emit(model.index(0, i), model.index(len(values) - 1, i))

    def connect_click(self, action: Callable[[int], object]) -> None:
        self.clicked.connect(lambda index: action(self.get_source_row(index)))

    def get_source_row(self, index: QModelIndex) -> int:
        return int(self._model.row_order[index.row()])

    def select_source_row(self, row: int | None) -> None:
        """Select `row` and scroll to it; None clears the selection."""
        view_rows = np.flatnonzero(self._model.row_order == row)
        if len(view_rows):
            self.selectRow(int(view_rows[0]))
        else:
            self.clearSelection()
