"""Collaborative filtering for logs of events alone: how well a candidate goes with the items that its user has had.

X has a 1 for each user and item with an event, and d is a degree in it. A row of the user u and the item i reads:

    degrees      the log counts of u's and of i's items and users on each side, and of i's newest events
    meetings     how often u has had i itself, on each side
    factors      with the SVD of X/√(dᵤ·dᵢ) cut off at several ranks: its value of Xᵤᵢ, and the cosine of u and i
    neighbours   the sum and the largest of S[j→i] over u's latest items j, where S[j→i] = Σᵥ Xᵥⱼ·Xᵥᵢ / (√dᵥ·√dⱼ·∜dᵢ)
    transitions  with times: how often i soon followed u's latest items in any history, summed with fading weights

Nothing is kept of a user but their history, so an event counts as soon as it is known.

    links        the tables of neighbours and of transitions
    item_model   what is fitted to all users' histories
    reading      from a history and the item model to a row's numbers
    statistic    the `Statistic` that puts these together
"""

from cctl_tf.statistics.affinities.statistic import Affinities, Affinity

__all__ = ["Affinities", "Affinity"]
