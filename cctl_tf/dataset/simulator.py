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
_CATEGORIES = 12  # Of items. Each has a line in _WARES.
_SEGMENTS = 8  # Of users
_TOPICS = 20  # Tags of the source's items, which have no effect on clicks.
_RANK = 3  # Of the latent factors of users and categories
_START = 1_767_225_600  # 1 January 2026, UTC, in seconds
_SPAN = 60 * 86_400  # 60 days
_CHUNK = 500_000  # Rows that are made at once, which bounds the memory.
_VISITING_SHARE = 0.85  # Of all users, in each domain, so that most users are shared but not all.
_MEAN_LOG_PRICE = 3  # A median price of about 20
_PRICE_EFFECT = 0.2  # What a unit of log price takes off the target's logit.
_RATE_ITERATIONS = 8  # Rescalings of the odds, which bring the mean probability close to the click rate asked for.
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
class _Users:
    """The users as one domain sees them.

    Attributes:
        bias, segment, age: Each is [users]. The bias is a user's effect on the logit.
        factors: [users, rank]. Their dot product with a category's factors adds to the logit.
        visitors: The users who appear in this domain, the most active first.
    """

    bias: np.ndarray
    factors: np.ndarray
    segment: np.ndarray
    age: np.ndarray
    visitors: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Items:
    """One domain's items. `topics` is [2, items], and the others are [items]. `titles` is empty if there are none."""

    bias: np.ndarray
    category: np.ndarray
    price: np.ndarray
    topics: np.ndarray
    titles: pa.Array


def _skewed(random: np.random.Generator, count: int, rows: int) -> np.ndarray:
    """Draws `rows` indexes below `count`. Squaring a uniform number makes the low ones the commonest."""
    return (count * random.random(rows) ** 2).astype(int)


def _named(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def _draw_clicks(random: np.random.Generator, logits: np.ndarray, rate: float) -> np.ndarray:
    """Shifts the logits so that their mean probability is about `rate`, and draws a 0 or a 1 for each."""
    odds = np.exp(logits)
    for _ in range(_RATE_ITERATIONS):
        odds *= rate / np.mean(odds / (1 + odds))
    return (random.random(len(logits)) < odds / (1 + odds)).astype(np.int8)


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
        """Yields a domain's log in order of time, in chunks.

        affinity     = user's bias + user's factors · category's factors
        source logit = item's bias + affinity, or − affinity in a spoiled row
        target logit = item's bias + affinity − price effect · centred log price
        """
        domain_index = DOMAINS.index(domain)
        shared_random = np.random.default_rng([self.seed, 0])  # It draws what both domains have in common.
        random = np.random.default_rng([self.seed, 1, domain_index])
        title_random = np.random.default_rng([self.seed, 2, domain_index])  # Apart, so that titles change nothing else.
        users = self._draw_users(shared_random, random)
        category_factors = shared_random.normal(0, 0.7, (_CATEGORIES, _RANK))
        items = self._draw_items(random, title_random)
        total_rows = self.target_rows if domain == TARGET else self.source_rows
        click_rate = self.target_rate if domain == TARGET else self.source_rate

        for start in range(0, total_rows, _CHUNK):
            rows = min(_CHUNK, total_rows - start)
            user = users.visitors[_skewed(random, len(users.visitors), rows)]
            item = _skewed(random, self.items, rows)
            affinity = users.bias[user] + np.sum(users.factors[user] * category_factors[items.category[item]], axis=1)
            seconds = _SPAN * (start + np.arange(rows) + random.random(rows)) / total_rows
            columns = {
                "time": _START + seconds.astype(int),
                "user_id": _named("u", user),
                "segment": _named("s", users.segment[user]),
                "age": users.age[user],
                "item_id": _named(domain[0], item),
                "category": _named("c", items.category[item]),
            }
            if self.titles:
                columns["title"] = items.titles.take(item)
            if domain == SOURCE:
                channel = random.integers(0, len(CHANNELS), rows)
                device = random.integers(0, len(DEVICES), rows)
                logits = np.where(self._is_spoiled(channel, device), -affinity, affinity) + items.bias[item]
                topics = [_named("topic", topic[item]) for topic in items.topics]
                columns["topics"] = pc.binary_join_element_wise(*topics, "|")
                columns["channel"] = pa.array(CHANNELS).take(channel)
                columns["device"] = pa.array(DEVICES).take(device)
            else:
                logits = affinity + items.bias[item] - _PRICE_EFFECT * (np.log(items.price[item]) - _MEAN_LOG_PRICE)
                columns["price"] = items.price[item]
            columns["click"] = _draw_clicks(random, logits, click_rate)
            yield pa.table(columns)

    def _draw_users(self, shared_random: np.random.Generator, random: np.random.Generator) -> _Users:
        """Draws users who are alike in both domains, save for a small part of their bias and whether they visit."""
        bias = shared_random.normal(0, 0.9, self.users)
        personal_factors = shared_random.normal(0, 0.4, (self.users, _RANK))
        segment = shared_random.integers(0, _SEGMENTS, self.users)
        age = shared_random.integers(16, 70, self.users)
        segment_factors = shared_random.normal(0, 0.7, (_SEGMENTS, _RANK))
        domain_bias = random.normal(0, 0.25, self.users)
        visitors = random.permutation(self.users)[: max(int(_VISITING_SHARE * self.users), 1)]
        return _Users(bias + domain_bias, personal_factors + segment_factors[segment], segment, age, visitors)

    def _draw_items(self, random: np.random.Generator, title_random: np.random.Generator) -> _Items:
        """Draws one domain's items. A title is a style and two wares of its category, such as "Light pan and whisk"."""
        bias = random.normal(0, 0.5, self.items)
        category = random.integers(0, _CATEGORIES, self.items)
        price = random.lognormal(_MEAN_LOG_PRICE, 1, self.items).round(2)
        topics = random.integers(0, _TOPICS, (2, self.items))
        # Each category has as many wares as there are styles.
        words = title_random.integers(0, len(_STYLES), (3, self.items if self.titles else 0))
        titles = pa.array(
            f"{_STYLES[style]} {_WARES[kind][first]} and {_WARES[kind][second]}".capitalize()
            for kind, style, first, second in zip(category, *words, strict=False)
        )
        return _Items(bias, category, price, topics, titles)

    def _is_spoiled(self, channel: np.ndarray, device: np.ndarray) -> np.ndarray:
        """Returns which source rows are harmful, [rows]."""
        by_harm = {
            "channel": channel == CHANNELS.index("giveaway"),
            "pair": (channel + device) % 2 == 1,
            "none": np.zeros(len(channel), bool),
        }
        return by_harm[self.harm]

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
        """Writes logs with the channel `giveaway` as a source of its own, and with titles in place of categories."""
        logs = dataclasses.replace(self, titles=True).write(folder)
        rows = pyarrow.csv.read_csv(logs.source)
        feed_path = os.path.join(folder, "feed.csv")
        giveaway_path = os.path.join(folder, "giveaway.csv")
        is_giveaway = pc.equal(rows["channel"], "giveaway")
        pyarrow.csv.write_csv(rows.filter(pc.invert(is_giveaway)), feed_path)
        pyarrow.csv.write_csv(rows.filter(is_giveaway), giveaway_path)
        return dataclasses.replace(
            logs,
            source=[feed_path, giveaway_path],
            item="item_id,title:text,price:numeric",
            context="device",
            shared="user_id,segment,title",
        )
