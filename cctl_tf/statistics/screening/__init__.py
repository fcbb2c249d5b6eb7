"""Screening: finding the parts of a source that disagree with the target, before any source row is learnt from.

1. A model of the target alone gives each source row a *reference logit* (`reference`).
2. Within a part of the source, the regression of the labels on that logit has a *slope*: about 1 where the part
   behaves like the target, 0 where its labels are noise, and −1 where they are inverted (`slopes`).
3. Each way to partition the source, by a column of few values or by two, is tested for slopes that differ. Parts
   that are nearer to noise than to the rest become `segments` of low weight (`search`).
"""

from cctl_tf.statistics.screening.reference import TargetModel, credit
from cctl_tf.statistics.screening.search import screen, screen_further, screen_whole, whole_sample_sizes
from cctl_tf.statistics.screening.segments import SOURCE_NUMBER, Segment, weigh_down

__all__ = [
    "SOURCE_NUMBER",
    "Segment",
    "TargetModel",
    "credit",
    "screen",
    "screen_further",
    "screen_whole",
    "weigh_down",
    "whole_sample_sizes",
]
