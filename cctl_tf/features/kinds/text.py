"""A column of titles or descriptions."""

import dataclasses
import functools
import unicodedata
from typing import Self

import numpy as np
import pyarrow as pa
import tensorflow as tf

from cctl_tf.features import tensors
from cctl_tf.features.base import Fitting, Lookup
from cctl_tf.features.kinds.lists import Tags
from cctl_tf.io import cells, sql
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs

# Scripts that put no spaces between words. Each character of theirs is a word, and so is each two in a row.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}][\x{3099}\x{309A}]?"
_LAST_DECOMPOSED = 0x2FA1D  # No later character has another form.
_FIRST_NON_ASCII = 0x80  # Earlier characters need only lower case, which `split_words` gives them.
_MOST_TEXTS = 200_000  # Words are counted in a sample of the distinct texts, which bounds memory.
_MOST_WORDS = 50_000  # Rarer words occur too seldom to learn an embedding for.
_SPARE_WORDS = 8  # Room for a new text that is longer than any in training.
_WIDTH_PER_LIST_LENGTH = 2  # A text may be this many times as long as a list of tags, as each word says less.


@functools.cache
def _normal_forms() -> tuple[np.ndarray, list[str]]:
    """The rising code points of the letters, marks and digits that NFKD or case folding changes, and their forms."""
    # Code point 0 is there so that every character has an entry at or before it.
    forms = {0: "", ord("\N{LATIN SMALL LETTER DOTLESS I}"): "i"}
    for character in map(chr, range(_FIRST_NON_ASCII, _LAST_DECOMPOSED + 1)):
        form = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
        if form != character and unicodedata.category(character)[0] in "LMN":
            forms[ord(character)] = form
    return np.array(sorted(forms), np.int32), [forms[code] for code in sorted(forms)]


def normalise(texts: tf.Tensor) -> tf.Tensor:
    """Spells [batch] texts one way, whatever their case, width or composition. TensorFlow has no such op."""
    codes, forms = _normal_forms()
    rows = tf.where(~tf.strings.regex_full_match(texts, r"[\x00-\x7f]*"))  # ASCII is left to `split_words`.
    decoded = tf.raw_ops.UnicodeDecode(input=tf.gather_nd(texts, rows), input_encoding="UTF-8", Tsplits=tf.int32)
    characters = decoded.char_values
    unchanged = tf.raw_ops.UnicodeEncode(
        input_values=characters, input_splits=tf.range(tf.size(characters) + 1), output_encoding="UTF-8"
    )
    index = tf.searchsorted(codes, characters, side="right") - 1
    has_form = (tf.gather(codes, index) == characters) & (index > 0)
    spelt = tf.where(has_form, tf.gather(forms, index), unchanged)
    joined = tensors.join_rows(tf.RaggedTensor.from_row_splits(spelt, decoded.row_splits, validate=False), "")
    # The Turkish capital İ folds to an i with a second dot.
    return tf.tensor_scatter_nd_update(texts, rows, tf.strings.regex_replace(joined, r"[iI]\x{307}", "i"))


def split_words(texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """From [batch] to the words in lower case and in order, and the row of each. Both are [words]."""
    texts = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), r"[^\pL\pN\pM ]+", " ")
    split = tf.raw_ops.StringSplitV2(input=tf.strings.regex_replace(texts, _UNSPACED, r" \0 "), sep="")
    words = split.values
    rows = split.indices[:, 0]
    is_unspaced = tf.strings.regex_full_match(words, _UNSPACED)
    starts_bigram = is_unspaced[:-1] & is_unspaced[1:] & (rows[:-1] == rows[1:])
    first = tf.cast(tf.where(starts_bigram)[:, 0], tf.int32)
    bigrams = tf.gather(words, first) + tf.gather(words, first + 1)
    # Word n sorts at 2n, and a bigram just after its first character.
    order = tf.argsort(tf.concat([2 * tf.range(tf.size(words)), 2 * first + 1], axis=0))
    all_words = tf.concat([words, bigrams], 0)
    all_rows = tf.concat([rows, tf.gather(rows, first)], 0)
    return tf.gather(all_words, order), tf.gather(all_rows, order)


@dataclasses.dataclass(frozen=True)
class Text(Tags):
    """A text, as its first `width` words. They are embedded like tags, and `statistics.matches` gives them a meaning.

    Attributes:
        normalised: Whether texts go through `normalise`. The vocabularies of formats 1 and 2 were made without.
    """

    kind = "text"
    is_content = True

    normalised: bool = False

    def survey(self, table: Table, logs: Logs) -> Self:
        return dataclasses.replace(self, normalised=True)

    def parse(self, table: Table, logs: Logs) -> cells.Parsed:
        return cells.free_text(table.need(self.name))

    def _words(self, db: sql.Database, rows: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the words of a sample of the distinct texts, and the text that each is in. Both are [words]."""
        distinct = f"SELECT DISTINCT {self.staged} AS text FROM ({rows})"
        texts = db.table(f"FROM ({distinct}) ORDER BY md5(text) LIMIT {_MOST_TEXTS}")["text"]
        words, text_of_word = self._split(tensors.from_texts(texts))
        return words.numpy(), text_of_word.numpy()

    def fit(self, fitting: Fitting) -> Self:
        """Sets `width` by the longest text in any domain."""
        longest = 1
        for rows in fitting.all_rows.values():
            _, text_of_word = self._words(fitting.db, rows)
            longest = int(np.bincount(text_of_word).max(initial=longest))
        limit = _WIDTH_PER_LIST_LENGTH * fitting.preparation.list_length
        return dataclasses.replace(self, width=min(longest + _SPARE_WORDS, limit))

    def count_ids(self, db: sql.Database, rows: str, separator: str) -> str:
        """The commonest words, by their occurrences in distinct texts."""
        words, _ = self._words(db, rows)
        db.connection.register("words", pa.table({"id": pa.array(words, pa.string())}))
        name = f"words_{db.serial()}"  # A new name each time, as the query is run only later.
        commonest = f"SELECT id, count(*) AS n FROM words GROUP BY id ORDER BY n DESC, id LIMIT {_MOST_WORDS}"
        db.run(f"CREATE TABLE {name} AS {commonest}")
        return f"FROM {name}"

    def split(self, values: tf.Tensor, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        return self._split(values)

    def _split(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return split_words(normalise(texts) if self.normalised else texts)

    def encode(self, values: tf.Tensor, lookup: Lookup) -> tf.Tensor:
        """Encodes each distinct text once, as an item's text recurs in many rows."""
        texts, text_of_row = tf.unique(values)
        return tf.gather(super().encode(texts, lookup), text_of_row)

    def id_boundaries(self, separator: str) -> tuple[str, ...]:
        """There are none, since a word means the same thing in every source."""
        return ()

    def from_example(self, values: tf.RaggedTensor, separator: str) -> tf.Tensor:
        return tensors.join_rows(values.with_values(tensors.as_text(values.values)), " ")

    def categories(self, vocabulary_size: int) -> int:
        return 0
