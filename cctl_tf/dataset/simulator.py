"""Simulated click logs of two surfaces, at any size.

Ids are skewed, users are partly shared, each domain has columns of its own, and a click depends on the user, the
item, and how the user's segment and taste suit the item's category. Part of the source is harmful: there, users
act against their usual selves.
"""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, SOURCE, TARGET

CHANNELS = ("search", "feed", "email", "push", "giveaway")
DEVICES = ("phone", "desktop", "tablet", "tv")
_CATEGORIES, _SEGMENTS, _TOPICS, _RANK = 12, 8, 20, 3
_START, _SPAN = 1_767_225_600, 60 * 86_400
_CHUNK = 500_000
_STYLES = ("classic", "light", "large", "handmade")
_WARES = [
    line.split()
    for line in (
        "kettle pan whisk ladle",
        "tent stove lantern rucksack",
        "guitar strings capo tuner",
        "easel brush canvas palette",
        "spade seeds hose trowel",
        "helmet saddle pump pedal",
        "novel atlas diary bookmark",
        "lamp rug cushion vase",
        "drill saw chisel clamp",
        "scarf boots gloves coat",
        "lens tripod flash filter",
        "puzzle dice cards kite",
    )
]


@dataclasses.dataclass(frozen=True)
class Simulation:
    """A simulated world.

    Attributes:
        harm: "channel" spoils the channel `giveaway`. "pair" spoils half of the (channel, device) pairs, in such a
            way that neither column says much alone. "none" spoils nothing.
        titles: Whether items have a title, whose words hint at their category.
    """

    source_rows: int = 60_000
    target_rows: int = 15_000
    users: int = 2_000
    items: int = 600
    source_rate: float = 0.2
    target_rate: float = 0.15
    harm: str = "channel"
    seed: int = 0
    titles: bool = False

    def rows(self, domain: str) -> Iterator[pa.Table]:
        """A domain's log in order of time, in chunks."""
        world, side = np.random.default_rng([self.seed, 0]), DOMAINS.index(domain)
        keenness, taste = world.normal(0, 0.9, self.users), world.normal(0, 0.4, (self.users, _RANK))
        segment, age = world.integers(0, _SEGMENTS, self.users), world.integers(16, 70, self.users)
        taste += world.normal(0, 0.7, (_SEGMENTS, _RANK))[segment]
        flavour = world.normal(0, 0.7, (_CATEGORIES, _RANK))
        random = np.random.default_rng([self.seed, 1, side])
        keenness += random.normal(0, 0.25, self.users)
        visitors = random.permutation(self.users)[: max(int(0.85 * self.users), 1)]
        appeal, category = random.normal(0, 0.5, self.items), random.integers(0, _CATEGORIES, self.items)
        price, topics = random.lognormal(3, 1, self.items).round(2), random.integers(0, _TOPICS, (2, self.items))
        total, rate = (self.target_rows, self.target_rate) if domain == TARGET else (self.source_rows, self.source_rate)

        words = np.random.default_rng([self.seed, 2, side]).integers(0, 4, (3, self.items if self.titles else 0))
        titles = pa.array(
            f"{_STYLES[a]} {_WARES[kind][b]} and {_WARES[kind][c]}".capitalize()
            for kind, a, b, c in zip(category, *words, strict=False)
        )

        def skewed(count: int, rows: int) -> np.ndarray:
            return (count * random.random(rows) ** 2).astype(int)

        def named(prefix: str, numbers: np.ndarray) -> pa.Array:
            return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

        for start in range(0, total, _CHUNK):
            rows = min(_CHUNK, total - start)
            user, item = visitors[skewed(len(visitors), rows)], skewed(self.items, rows)
            liking = keenness[user] + np.sum(taste[user] * flavour[category[item]], axis=1)
            columns = {
                "time": _START + (_SPAN * (start + np.arange(rows) + random.random(rows)) / total).astype(int),
                "user_id": named("u", user),
                "segment": named("s", segment[user]),
                "age": age[user],
                "item_id": named(domain[0], item),
                "category": named("c", category[item]),
            }
            if self.titles:
                columns["title"] = titles.take(item)
            if domain == SOURCE:
                channel, device = random.integers(0, len(CHANNELS), rows), random.integers(0, len(DEVICES), rows)
                spoiled = {"channel": channel == 4, "pair": (channel + device) % 2 == 1, "none": False}[self.harm]
                logit = np.where(spoiled, -liking, liking) + appeal[item]
                columns["topics"] = pc.binary_join_element_wise(*(named("topic", t[item]) for t in topics), "|")
                columns |= {"channel": pa.array(CHANNELS).take(channel), "device": pa.array(DEVICES).take(device)}
            else:
                logit = liking + appeal[item] - 0.2 * (np.log(price[item]) - 3)
                columns["price"] = price[item]
            odds = np.exp(logit)
            for _ in range(8):
                odds *= rate / np.mean(odds / (1 + odds))
            yield pa.table(columns | {"click": (random.random(rows) < odds / (1 + odds)).astype(np.int8)})

    def write(self, folder: str | os.PathLike[str], suffix: str = "csv") -> Logs:
        """Writes source and target as "csv" or "parquet", and returns their description."""
        os.makedirs(folder, exist_ok=True)
        paths = {domain: os.path.join(folder, f"{domain}.{suffix}") for domain in DOMAINS}
        plain = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
        for domain, path in paths.items():
            chunks = self.rows(domain)
            first = next(chunks)
            with (
                pyarrow.csv.CSVWriter(path, first.schema, write_options=plain)
                if suffix == "csv"
                else pyarrow.parquet.ParquetWriter(path, first.schema)
            ) as writer:
                writer.write_table(first)
                for chunk in chunks:
                    writer.write_table(chunk)
        return Logs(
            source=paths[SOURCE],
            target=paths[TARGET],
            label="click",
            user="user_id,segment,age:numeric",
            item="item_id,category,price:numeric,topics:tags",
            context="channel,device",
            shared="user_id,segment,category",
            time="time",
        )

    def write_two_sources(self, folder: str | os.PathLike[str]) -> Logs:
        """With the channel `giveaway` as a source of its own, and with titles in place of categories."""
        logs = dataclasses.replace(self, titles=True).write(folder)
        rows, paths = (
            pyarrow.csv.read_csv(logs.source),
            [os.path.join(folder, f"{n}.csv") for n in ("feed", "giveaway")],
        )
        is_giveaway = pc.equal(rows["channel"], "giveaway")
        for path, kept in zip(paths, (pc.invert(is_giveaway), is_giveaway), strict=True):
            pyarrow.csv.write_csv(rows.filter(kept), path)
        item, shared = "item_id,title:text,price:numeric", "user_id,segment,title"
        return dataclasses.replace(logs, source=paths, item=item, context="device", shared=shared)
