"""Splitting text into words, in any script and with stock ops."""

import tensorflow as tf

# Scripts that put no spaces between words. Each character of theirs is a word, and so is each two in a row.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"


def split(texts: tf.Tensor, unspaced: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """From [batch] to the words in lower case and the row of each, both [words]. The rows are in no order.

    Args:
        unspaced: Whether to look for such scripts, which takes time.
    """
    texts = tf.strings.regex_replace(tf.strings.lower(texts, "utf-8"), r"[^\pL\pN\pM ]+", " ")
    if unspaced:
        texts = tf.strings.regex_replace(texts, UNSPACED, r" \0 ")
    found = tf.raw_ops.StringSplitV2(input=texts, sep="")
    words, rows = found.values, found.indices[:, 0]
    if not unspaced:
        return words, rows
    single = tf.strings.regex_full_match(words, UNSPACED)
    first = tf.where(single[:-1] & single[1:] & (rows[:-1] == rows[1:]))[:, 0]
    pairs = tf.gather(words, first) + tf.gather(words, first + 1)
    return tf.concat([words, pairs], axis=0), tf.concat([rows, tf.gather(rows, first)], axis=0)
