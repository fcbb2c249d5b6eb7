"""SQL that reads a cell as a list of ids or as a vector."""

from cctl_tf.io import cells, sql
from cctl_tf.io.cells import Cell, Parsed, as_text

SEPARATOR_IN_PART = "\u241f"  # Stands for the list separator inside one part of a list.
# A list as Python, NumPy, JSON, Athena, PostgreSQL or Spark prints it, and one of its parts.
_BRACKETED = r"""(?s)^\s*(?:\[(.*)\]|\{([^:]*)\}|\((["'].*|[\d\s]+,[\d\s,]*|)\)|\w*(?:Array|List)\w*\((.*)\))\s*$"""
_PART = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*"""


def _as_json(cell: Cell) -> Cell:
    """BigQuery wraps a list and each of its parts in a struct."""
    return Cell(cell.name, f"to_json({cell.value})", "json") if "struct" in (cell.type, cell.element) else cell


def _stored(cell: Cell) -> str:
    """The texts of a cell that its file stores as a list; else null."""
    value = cell.value
    if cell.element:
        return f"list_transform({value}, lambda part: {as_text(Cell(cell.name, 'part', cell.element))})"
    return (
        f"CASE WHEN json_type({value}) = 'OBJECT' THEN {value} ->> '$.*[*].*'"
        f" WHEN json_type({value}, '$[0]') = 'OBJECT' THEN {value} ->> '$[*].*'"
        f" WHEN json_type({value}) = 'ARRAY' THEN {value} ->> '$[*]' END"
    )


def _printed(text: str, separator: str) -> str:
    """A bracketed list as text with separators. Other text stays."""
    mark = sql.text(separator)
    inner = rf"regexp_replace({text}, {sql.text(_BRACKETED)}, '\1\2\3\4')"
    inner = rf"regexp_replace({inner}, 'np\.\w+\(([^)]*)\)', '\1', 'g')"
    inner = (
        rf"CASE WHEN regexp_full_match({text}, '[][\d\s.e+-]*') THEN regexp_replace({inner}, '\s+', ',', 'g')"
        f" ELSE {inner} END"
    )
    unquoted = r"""coalesce(try(one::JSON ->> '$'), regexp_replace(one[2:-2], '\\(.)', '\1', 'g'))"""
    quoted = """one[1] IN ('"', '''') AND one[1] = one[-1]"""
    part = (
        f"CASE WHEN {quoted} THEN replace({unquoted}, {mark}, '{SEPARATOR_IN_PART}')"
        " WHEN lower(trim(one)) NOT IN ('null', 'none', 'nan') THEN one END"
    )
    listed = f"list_transform(regexp_extract_all({inner}, {sql.text(_PART)}), lambda one: {part})"
    is_list = f"regexp_matches({text}, {sql.text(_BRACKETED)}) AND NOT contains({text}, ']' || {mark})"
    return f"CASE WHEN {is_list} THEN coalesce(array_to_string({listed}, {mark}), '') ELSE {text} END"


def parts(cell: Cell, separator: str) -> str:
    """A list of texts, from a list or from text with separators."""
    cell = _as_json(cell)
    if cell.element:
        return _stored(cell)
    split = f"string_split({as_text(cell)}, {sql.text(separator)})"
    return f"coalesce({_stored(cell)}, {split})" if cell.type == "json" else split


def as_delimited(cell: Cell, separator: str) -> str:
    """Text, with separators between the parts of a list."""
    listed = f"array_to_string({parts(cell, separator)}, {sql.text(separator)})"
    if cell.type == "json":
        return f"CASE json_type({cell.value}) WHEN 'ARRAY' THEN {listed} ELSE {as_text(cell)} END"
    return listed if cell.element and cell.element != "struct" else as_text(cell)


def joined(cell: Cell, separator: str) -> Parsed:
    """Tags or a sequence, as text with separators: the form that the served model takes."""
    cell, mark = _as_json(cell), sql.text(separator)
    whole = f"list_transform({_stored(cell)}, lambda one: replace(one, {mark}, '{SEPARATOR_IN_PART}'))"
    text = f"array_to_string({whole}, {mark})" if cell.element else _printed(as_text(cell), separator)
    if cell.type == "json":
        stored = f"json_type({cell.value}) IN ('ARRAY', 'OBJECT')"
        text = f"CASE WHEN {stored} THEN array_to_string({whole}, {mark}) ELSE {text} END"
    untidy = r"regexp_matches(text, '\s|\.0|T(rue|RUE)|F(alse|ALSE)|\\N')"
    tidied = f"array_to_string(list_transform(string_split(text, {mark}), lambda one: {cells.tidy('one')}), {mark})"
    value = f"list_transform([{text}], lambda text: CASE WHEN {untidy} THEN {tidied} ELSE text END)[1]"
    faults = [cells.too_long(text if cell.element else as_text(cell))]
    if cell.type == "varchar":
        faults.append((rf"regexp_matches({cell.value}, '^\[.*\s\.\.\.\s')", "was cut short when it was printed"))
    if cell.type == "json":
        wide = f"greatest(len(json_keys({cell.value})), len(json_keys({cell.value}, '$[0]'))) > 1"
        faults.append((wide, "holds records of several fields, not ids"))
    return Parsed(cell, f"coalesce({value}, '')", tuple(faults), f"({value} <> {text})")


def vector(cell: Cell, separator: str, length: int | None) -> Parsed:
    cell = _as_json(cell)
    if cell.element:
        value = f"{cell.value}::FLOAT[]"
        faults = []
    else:
        text = f"array_to_string({parts(cell, ',')}, ',')" if cell.type == "json" else as_text(cell)
        text = f"CASE WHEN lower(trim({text})) NOT IN {cells.MISSING} THEN {text} END"
        pieces = rf"regexp_extract_all(replace({text}, {sql.text(separator)}, ' '), '[^][{{}}()\s,]+')"
        value = f"list_transform({pieces}, lambda one: TRY_CAST(one AS FLOAT))"
        given = f"list_filter({pieces}, lambda one: lower(one) NOT IN {cells.MISSING})"
        faults = [(f"list_count({value}) < len({given})", "is not a vector")]
        if cell.type == "json":  # A null inside a JSON array keeps its place.
            value = f"coalesce(TRY_CAST({_stored(cell)} AS FLOAT[]), {value})"
            value = f"CASE WHEN json_type({cell.value}) <> 'NULL' THEN {value} END"
    if length is not None:
        faults.append((f"len({value}) NOT IN (0, {length})", f"is not a vector of {length} numbers"))
    return Parsed(cell, value, tuple(faults))
