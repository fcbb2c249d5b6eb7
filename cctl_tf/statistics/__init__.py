"""What is learnt from the training rows by counting, before any gradient step. It is NumPy and SciPy on plain arrays.

To read it, start with `base`, the contract that every statistic keeps, and `folds`, which keeps a row's own label
out of what it reads.

    schema, rows     the columns of the logs, and their rows as arrays
    partitions       those rows in parts by user, for logs that are counted on many cores or machines
    logistic         logistic regression: gradients, Hessians and Newton's method
    additive         the model `logit = offset + Σ effect(column)`, with priors by empirical Bayes
    encodings        target encodings of columns and of pairs of columns
    matches          how like a candidate is to what its user has clicked
    tastes           collaborative filtering: how a candidate goes with the other items that its user has met
    pieces           target encodings of single words, tags and fine bins
    indicators       one-hot codes of columns with few values
    interactions     tests of which columns interact
    confirming       checking such a finding on validation rows
    screening        tests of which parts of a source disagree with the target

Each statistic is served by a Keras layer in `cctl_tf.layers.statistics`.
"""

from cctl_tf.statistics.base import ArraySpec, Remapping, Statistic
from cctl_tf.statistics.folds import Folds
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import Field, Schema, Side

__all__ = ["ArraySpec", "Field", "Folds", "Remapping", "Rows", "Schema", "Side", "Statistic"]
