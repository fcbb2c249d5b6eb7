"""SQL that reads a cell as a list of ids or as a vector."""

from cctl_tf.io import cells, sql
from cctl_tf.io.cells import Cell, Parsed, as_text

SEPARATOR_IN_PART = "\u241f"  # Stands for the list separator inside one part of a list.
_WRITTEN_LIST = r"""^\[(["'\d].*)?\]$"""


def parts(cell: Cell, separator: str) -> str:
    """A list of texts, from a list or from text with separators."""
    if cell.element:
        return f"list_transform({cell.value}, lambda part: {as_text(Cell(cell.name, 'part', cell.element))})"
    split = f"string_split({as_text(cell)}, {sql.text(separator)})"
    if cell.type == "json":
        return f"CASE json_type({cell.value}) WHEN 'ARRAY' THEN {cell.value} ->> '$[*]' ELSE {split} END"
    return split


def as_delimited(cell: Cell, separator: str) -> str:
    """Text, with separators between the parts of a list."""
    if cell.element or cell.type == "json":
        return f"array_to_string({parts(cell, separator)}, {sql.text(separator)})"
    return as_text(cell)


def joined(cell: Cell, separator: str) -> Parsed:
    """Tags or a sequence, as text with separators: the form that the served model takes."""

    def join(listed: str) -> str:
        whole = f"list_transform({listed}, lambda one: replace(one, {sql.text(separator)}, '{SEPARATOR_IN_PART}'))"
        return f"array_to_string({whole}, {sql.text(separator)})"

    text = as_text(cell)
    if cell.element:
        text = join(parts(cell, separator))
    elif cell.type == "json":
        text = f"CASE json_type({cell.value}) WHEN 'ARRAY' THEN {join(parts(cell, separator))} ELSE {text} END"
    elif cell.type == "varchar":  # Warehouses and pandas write a list as ["a", "b"].
        written = join(f"TRY_CAST({text} AS VARCHAR[])")
        text = f"coalesce(CASE WHEN regexp_matches({text}, {sql.text(_WRITTEN_LIST)}) THEN {written} END, {text})"
    untidy = rf"regexp_matches({text}, '\s|\.0|T(rue|RUE)|F(alse|ALSE)')"
    listed = f"string_split({text}, {sql.text(separator)})"
    tidied = f"array_to_string(list_transform({listed}, lambda one: {cells.tidy('one')}), {sql.text(separator)})"
    value = f"CASE WHEN {untidy} THEN {tidied} ELSE {text} END"
    return Parsed(cell, f"coalesce({value}, '')", (cells.too_long(text),), f"({value} <> {text})")


def vector(cell: Cell, separator: str, length: int | None) -> Parsed:
    if cell.element:
        value = f"{cell.value}::FLOAT[]"
        faults = []
    else:
        text = f"trim({as_text(cell)}, '[] ')"
        pieces = rf"regexp_extract_all(replace({text}, {sql.text(separator)}, ' '), '[^\s,]+')"
        value = f"list_transform({pieces}, lambda one: TRY_CAST(one AS FLOAT))"
        faults = [(f"list_count({value}) < len(list_filter({pieces}, lambda one: one <> 'null'))", "is not a vector")]
    if length is not None:
        faults.append((f"len({value}) NOT IN (0, {length})", f"is not a vector of {length} numbers"))
    return Parsed(cell, value, tuple(faults))
