"""The built-in parts of each of the objective's slots."""

from reinforge.config.lookup import built_in
from reinforge.objectives.parts import aggregates, contexts, corrections, orders, ratios, surrogates
from reinforge.objectives.parts.advantage import by_group, by_model, by_tree, by_turn
from reinforge.objectives.parts.credit import by_internals, by_text, by_token
from reinforge.objectives.parts.credit import by_model as credit_by_model
from reinforge.objectives.parts.credit import by_turn as credit_by_turn
from reinforge.objectives.parts.select import by_token as selection
from reinforge.objectives.parts.select import by_tree as selection_by_tree
from reinforge.objectives.parts.signals import divergences, per_token, verdicts
from reinforge.objectives.parts.statistics import clip_bounds, offline, per_update
from reinforge.objectives.parts.targets import balancing, returns
from reinforge.objectives.parts.terms import by_model as terms_by_model
from reinforge.objectives.parts.terms import flows, imitation, preferences, regularizers
from reinforge.objectives.parts.weights import by_token as weights
from reinforge.objectives.parts.weights import by_tree as weights_by_tree

BUILT_IN = {
    "contexts": built_in(contexts),
    "signals": built_in(per_token, divergences, verdicts),
    "targets": built_in(returns, balancing),
    "advantage": built_in(by_group, by_model, by_tree, by_turn),
    "credit": built_in(by_token, credit_by_model, by_text, by_internals, credit_by_turn),
    "order": built_in(orders),
    "statistics": built_in(per_update, offline, clip_bounds),
    "select": built_in(selection, selection_by_tree),
    "weights": built_in(weights, weights_by_tree),
    "ratio": built_in(ratios),
    "surrogate": built_in(surrogates),
    "correction": built_in(corrections),
    "terms": built_in(regularizers, flows, terms_by_model, imitation, preferences),
    "aggregate": built_in(aggregates),
}
