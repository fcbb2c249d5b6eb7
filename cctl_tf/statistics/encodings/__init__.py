"""Target encodings: what the training rows say about each value of a column, or of a pair of columns.

For a value with n rows, in a domain whose click rate is ȳ, a model may read these features:

    lift         Σ(y − ȳ) / (n·ȳ(1 − ȳ) + 1/spread), about its log-odds against the domain's
    count        log(1 + n)
    effect       its term in the additive model `logit = μ + Σ effect(column)`. Unlike the lift, it does not credit
                 a user with the appeal of the items that they happened to see.
    popularity   the mean log count of its partners: a user's items, or an item's users
    company      the mean effect of its partners
    graph_prior  the effect that is usual at its place in the user-item graph, fading as its own rows grow

The last three are for the user id and the item id only. Each domain is counted by itself, the sources first. The
target's effects then have a fitted multiple of the sources' effects as their prior mean, which is how the target
*borrows* from them. That multiple may be 0 or less.

    sums         the running sums of one label in one domain, and the features that follow from them
    priors       estimating the priors from the rows
    graph_prior  the feature of that name
    layout       where each feature goes in a model's input and in the served table
    counting     cross-fitting all of them
    statistic    the `Statistic` that puts these together
"""

from cctl_tf.statistics.encodings.layout import Block, Encoding
from cctl_tf.statistics.encodings.statistic import TargetEncodings
from cctl_tf.statistics.encodings.sums import FEATURES, Priors

__all__ = ["FEATURES", "Block", "Encoding", "Priors", "TargetEncodings"]
