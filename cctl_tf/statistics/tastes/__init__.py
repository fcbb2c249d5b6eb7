"""Collaborative filtering: how well a candidate goes with the other items that its user has met, in any domain.

Two matrices of users by items stand behind it. C says what each user clicked. R has the residuals: the clicks less
what the click rate, the item and the user alone would predict. Each is scaled by 1/√degree on both sides. With the SVD
C ≈ W·Σ·Vᵀ and the item similarities S = CᵀC, a row of the user u and the item i may read these *parts*:

    degrees      the log counts of u's and of i's clicks and meetings, and the two biases. Every row reads these.
    factors      (R·V)ᵤ · Vᵢ     how u took items like i
                 Wᵤ · (Rᵀ·W)ᵢ    how users like u took i
                 the cosine of (W·Σ)ᵤ and (V·Σ)ᵢ
                 Each product is summed over bands of the factors, so that the model can weigh the leading ones apart.
    neighbours   Σⱼ Sᵢⱼ·Cᵤⱼ and Σⱼ Sᵢⱼ·Rᵤⱼ, over the items j that are most like i
    meetings     how often u has met and clicked i itself, on each side

Nothing is kept of a user but their history, so a click counts as soon as it is known.

    histories    which items each user has met, and the two matrices
    item_model   what is fitted to all users' histories: factors, neighbours and biases of items
    reading      from a history and the item model to a row's numbers
    statistic    the `Statistic` that puts these together
"""

from cctl_tf.statistics.tastes.statistic import Taste, Tastes

__all__ = ["Taste", "Tastes"]
