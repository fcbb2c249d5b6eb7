"""SQL that reads a cell as a list of ids or as a vector."""

from cctl_tf.io import cells, sql
from cctl_tf.io.cells import Cell, Fault, Parsed, as_text

SEPARATOR_IN_PART = "\u241f"  # Stands for the list separator inside one part of a list.

# The ways in which a list is printed. Each has one group, which captures what is between the brackets.
_SQUARE_BRACKETS = r"\[(.*)\]"  # Python, NumPy, JSON and Athena
_BRACES = r"\{([^:]*)\}"  # PostgreSQL and Python's sets. With a colon it would be a dict.
_TUPLE = r"""\((["'].*|[\d\s]+,[\d\s,]*|)\)"""  # Only of quoted text or digits, since "(none)" is no list.
_CONSTRUCTOR = r"\w*(?:Array|List)\w*\((.*)\)"  # Spark, as in WrappedArray(a, b)
_PRINTED_LIST = rf"(?s)^\s*(?:{_SQUARE_BRACKETS}|{_BRACES}|{_TUPLE}|{_CONSTRUCTOR})\s*$"
# One part of a printed list: text in double quotes, text in single quotes, or anything up to a comma.
_PRINTED_PART = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*"""
_NUMPY_SCALAR = r"np\.\w+\(([^)]*)\)"  # NumPy 2 prints 3 in a list as np.int64(3).
_NUMPY_ARRAY = r"[][\d\s.e+-]*"  # An array of numbers is printed with spaces and no commas.
_ELIDED = r"^\[.*\s\.\.\.\s"  # NumPy prints "..." in place of the middle of a long array.
_MAY_BE_UNTIDY = r"\s|\.0|T(rue|RUE)|F(alse|ALSE)|\\N"  # Found in any list that `cells.tidy` would change.
_VECTOR_ENTRY = r"[^][{}()\s,]+"  # Anything between brackets, spaces and commas


def _structs_as_json(cell: Cell) -> Cell:
    """Turns a struct, or a list of structs, into JSON. BigQuery wraps a list and each of its parts in a struct."""
    if "struct" in (cell.type, cell.element):
        return Cell(cell.name, f"to_json({cell.value})", "json")
    return cell


def _stored_parts(cell: Cell) -> str:
    """Returns SQL for the parts, as texts, of a list cell or a JSON cell. It is null for JSON that holds no list."""
    value = cell.value
    if cell.element:
        part = Cell(cell.name, "part", cell.element)
        return f"list_transform({value}, lambda part: {as_text(part)})"
    when_wrapped_list = f"WHEN json_type({value}) = 'OBJECT' THEN {value} ->> '$.*[*].*'"  # {"list": [{"item": 1}]}
    when_wrapped_parts = f"WHEN json_type({value}, '$[0]') = 'OBJECT' THEN {value} ->> '$[*].*'"  # [{"item": 1}]
    when_plain_list = f"WHEN json_type({value}) = 'ARRAY' THEN {value} ->> '$[*]'"  # [1]
    return f"CASE {when_wrapped_list} {when_wrapped_parts} {when_plain_list} END"


def _printed_to_delimited(text: str, separator: str) -> str:
    """Returns SQL that turns a printed list, such as "['a', 'b']", into text with separators. Other text stays."""
    separator_sql = sql.text(separator)

    # What is between the brackets, with commas between its parts
    contents = rf"regexp_replace({text}, {sql.text(_PRINTED_LIST)}, '\1\2\3\4')"
    contents = rf"regexp_replace({contents}, '{_NUMPY_SCALAR}', '\1', 'g')"
    is_numpy_array = f"regexp_full_match({text}, '{_NUMPY_ARRAY}')"
    spaces_to_commas = rf"regexp_replace({contents}, '\s+', ',', 'g')"
    contents = f"CASE WHEN {is_numpy_array} THEN {spaces_to_commas} ELSE {contents} END"

    # Each part without its quotes, or null if it is missing
    is_quoted = "part[1] IN ('\"', '''') AND part[1] = part[-1]"
    as_json_string = "try(part::JSON ->> '$')"
    without_backslashes = r"regexp_replace(part[2:-2], '\\(.)', '\1', 'g')"
    unquoted = _hide_separators(f"coalesce({as_json_string}, {without_backslashes})", separator)
    is_present = "lower(trim(part)) NOT IN ('null', 'none', 'nan')"
    clean_part = f"CASE WHEN {is_quoted} THEN {unquoted} WHEN {is_present} THEN part END"

    raw_parts = f"regexp_extract_all({contents}, {sql.text(_PRINTED_PART)})"
    clean_parts = f"list_transform({raw_parts}, lambda part: {clean_part})"
    delimited = f"coalesce(array_to_string({clean_parts}, {separator_sql}), '')"

    is_bracketed = f"regexp_matches({text}, {sql.text(_PRINTED_LIST)})"
    has_bracketed_parts = f"contains({text}, ']' || {separator_sql})"  # As "[a]|[b]" has, which is already delimited
    return f"CASE WHEN {is_bracketed} AND NOT {has_bracketed_parts} THEN {delimited} ELSE {text} END"


def _hide_separators(part: str, separator: str) -> str:
    """Returns SQL that replaces the separator inside one part, so that the part is not split later."""
    return f"replace({part}, {sql.text(separator)}, '{SEPARATOR_IN_PART}')"


def parts(cell: Cell, separator: str) -> str:
    """Returns SQL for a list of texts, from a cell that holds a list or text with separators."""
    cell = _structs_as_json(cell)
    if cell.element:
        return _stored_parts(cell)
    split = f"string_split({as_text(cell)}, {sql.text(separator)})"
    return f"coalesce({_stored_parts(cell)}, {split})" if cell.type == "json" else split


def as_delimited(cell: Cell, separator: str) -> str:
    """Returns SQL for any cell as text to write out, with separators between the parts of a list."""
    delimited = f"array_to_string({parts(cell, separator)}, {sql.text(separator)})"
    if cell.type == "json":
        return f"CASE json_type({cell.value}) WHEN 'ARRAY' THEN {delimited} ELSE {as_text(cell)} END"
    if cell.element and cell.element != "struct":
        return delimited
    return as_text(cell)


def joined(cell: Cell, separator: str) -> Parsed:
    """Reads tags or a sequence as tidied ids with separators between them, the form that the served model takes."""
    cell = _structs_as_json(cell)
    separator_sql = sql.text(separator)

    stored_parts = f"list_transform({_stored_parts(cell)}, lambda part: {_hide_separators('part', separator)})"
    from_list = f"array_to_string({stored_parts}, {separator_sql})"
    from_text = _printed_to_delimited(as_text(cell), separator)
    if cell.element:
        text = from_list
    elif cell.type == "json":
        holds_list = f"json_type({cell.value}) IN ('ARRAY', 'OBJECT')"
        text = f"CASE WHEN {holds_list} THEN {from_list} ELSE {from_text} END"
    else:
        text = from_text

    tidy_parts = f"list_transform(string_split(text, {separator_sql}), lambda part: {cells.tidy('part')})"
    tidy_text = f"array_to_string({tidy_parts}, {separator_sql})"
    tidied_if_needed = f"CASE WHEN regexp_matches(text, '{_MAY_BE_UNTIDY}') THEN {tidy_text} ELSE text END"
    # A lambda over a list of one element gives the long expression a name, so that it is not written three times.
    value = f"list_transform([{text}], lambda text: {tidied_if_needed})[1]"

    faults = [cells.too_long(text if cell.element else as_text(cell))]
    if cell.type == "varchar":
        faults.append((f"regexp_matches({cell.value}, '{_ELIDED}')", "was cut short when it was printed"))
    if cell.type == "json":
        field_count = f"greatest(len(json_keys({cell.value})), len(json_keys({cell.value}, '$[0]')))"
        faults.append((f"{field_count} > 1", "holds records of several fields, not ids"))
    return Parsed(cell, f"coalesce({value}, '')", tuple(faults), untidy=f"({value} <> {text})")


def vector(cell: Cell, separator: str, length: int | None) -> Parsed:
    """Reads a list of floats. If `length` is given, a vector that is not empty must have that many."""
    cell = _structs_as_json(cell)
    faults: list[Fault] = []
    if cell.element:
        value = f"{cell.value}::FLOAT[]"
    else:
        text = f"array_to_string({parts(cell, ',')}, ',')" if cell.type == "json" else as_text(cell)
        text = f"CASE WHEN lower(trim({text})) NOT IN {cells.MISSING} THEN {text} END"
        spaced = f"replace({text}, {sql.text(separator)}, ' ')"
        entries = f"regexp_extract_all({spaced}, '{_VECTOR_ENTRY}')"
        value = f"list_transform({entries}, lambda entry: TRY_CAST(entry AS FLOAT))"
        present_entries = f"list_filter({entries}, lambda entry: lower(entry) NOT IN {cells.MISSING})"
        # `list_count` leaves out nulls, which is what an entry that is no number has become.
        faults.append((f"list_count({value}) < len({present_entries})", "is not a vector"))
        if cell.type == "json":  # A null inside a JSON array keeps its position.
            value = f"coalesce(TRY_CAST({_stored_parts(cell)} AS FLOAT[]), {value})"
            value = f"CASE WHEN json_type({cell.value}) <> 'NULL' THEN {value} END"
    if length is not None:
        faults.append((f"len({value}) NOT IN (0, {length})", f"is not a vector of {length} numbers"))
    return Parsed(cell, value, tuple(faults))
