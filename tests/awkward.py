"""A small log with awkward cells, and ways to write and read it."""

import datetime
import json

from cctl_tf import Logs, Reading
from cctl_tf.dataset import staging
from cctl_tf.features.base import staged_name
from cctl_tf.io import sql

USERS = ["007", "7", "12345678901234567890", "Zoë", "#1", "a'b", "2020-01-01"]
ROWS = [
    {
        "user": USERS[n % 7],
        "item": n % 5,
        "price": None if n % 9 == 0 else n / 4,
        "tags": ["x", "y z"][: n % 3],
        "when": 1_700_000_000 + 86_400 * n,
        "click": int(n % 4 == 0),
    }
    for n in range(40)
]
EXPECTED = [(r["user"], str(r["item"]), r["price"], "|".join(r["tags"]), r["when"], bool(r["click"])) for r in ROWS]


def logs_of(path, **changes):
    reading = {key: changes.pop(key) for key in list(changes) if key in Reading.__dataclass_fields__}
    columns = {"label": "click", "user": "user", "item": "item,price:numeric,tags:tags", "time": "when"}
    return Logs(**{"source": str(path), "target": str(path), **columns, **changes}, reading=Reading(**reading))


def staged(logs, role="target", names=("user", "item", "price", "tags")):
    with sql.Database() as db:
        rows = staging.stage(db, logs).rows[role]
        return db.run(f"SELECT {', '.join(map(staged_name, names))}, time, label FROM ({rows})")


def text(separator=",", header=True, **spell):
    spell = {"tags": "|".join, "price": lambda price: "" if price is None else price} | spell
    lines = [separator.join(str(spell.get(key, str)(value)) for key, value in row.items()) for row in ROWS]
    return "\n".join([separator.join(ROWS[0])] * header + lines) + "\n"


def dates(spelling):
    return lambda time: datetime.datetime.fromtimestamp(time, datetime.UTC).strftime(spelling)


def lines(rows=ROWS):
    return "".join(json.dumps({k: v for k, v in row.items() if v is not None}) + "\n" for row in rows)


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
