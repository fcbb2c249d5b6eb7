"""Target encodings: what the training rows say about each value of a column, or of a pair of columns.

For a value with n rows, in a domain whose click rate is ȳ, a model may read these features:

    lift         asinh(Σ(y − ȳ) / (n·ȳ(1 − ȳ) + 1/s)), about its log-odds against the domain's. The variance of
                 the lifts' prior, s, is called their *spread*.
    count        log(1 + n) / 4
    effect       its term in the additive model `logit = μ + Σ effect(column)`, with its graph prior and what it
                 borrows. Unlike the lift, it does not credit a user with the appeal of the items that they saw.
    popularity   ½ Σ(the partner's log count − that of all rows) / (n + 2). A row's user and item are *partners*.
    company      2 Σ(the partner's effect) / (n + 2)
    graph_prior  2.5 × the effect that is usual at its place in the user-item graph, fading as its own rows grow

The last three are for the user id and the item id only. Each domain is counted by itself, the sources first. The
target's effects then have a fitted multiple of the sources' effects as their prior mean, which is how the target
*borrows* from them. That multiple may be 0 or less.

    sums         the running sums of one label in one domain, and the features that follow from them
    priors       estimating the priors from the rows
    graph_prior  the feature of that name
    layout       where each feature goes in a model's input and in the served table
    counting     cross-fitting all of them
    tasks        the steps of that which go over rows
    statistic    the `Statistic` that puts these together
"""

from cctl_tf.statistics.encodings.layout import Block, Encoding
from cctl_tf.statistics.encodings.statistic import TargetEncodings
from cctl_tf.statistics.encodings.sums import FEATURES, Priors

__all__ = ["FEATURES", "Block", "Encoding", "Priors", "TargetEncodings"]
