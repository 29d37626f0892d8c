"""Parts that read a tree of segments are checked on a tree that was worked out on paper."""

import math

TESTED_IN = dict.fromkeys(
    [
        "backed_up_outcomes",
        "by_branching",
        "each_segment_once",
        "first_segment",
        "global_and_local_gain",
        "sibling_standardized",
        "value_gain",
    ],
    "objectives/parts/test_trees.py",
)
OTHER_SETTINGS = {"unsure_tokens": [{"below": 0.3}]}


def unsure_tokens(x, below=0.9):
    return math.exp(x.sampler_logprob) < below
