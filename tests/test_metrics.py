"""The metrics against the papers' numbers, scikit-learn, SciPy and values worked out by hand."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import bootstrap, mannwhitneyu
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from contextclaim_nb.lib.evaluation.metrics import (
    METRICS,
    auc,
    auc_difference,
    auc_interval,
    bootstrap_se,
    compare,
    confusion,
    interval,
    over_seeds,
    scores,
)
from contextclaim_nb.lib.evaluation.published import published, published_counts

# TP, FP, FN, TN on CT22 test and on PoliClaim test
RAVE_COUNTS = {
    "Text-only": {"CT22": (120, 16, 29, 86), "PoliClaim": (259, 0, 262, 295)},
    "Rand-K": {"CT22": (125, 25, 24, 77), "PoliClaim": (276, 0, 245, 295)},
    "Search-K": {"CT22": (129, 23, 20, 79), "PoliClaim": (275, 0, 246, 295)},
    "RAVE-Stats": {"CT22": (125, 24, 24, 78), "PoliClaim": (231, 0, 290, 295)},
    "RAVE-Meta": {"CT22": (124, 23, 25, 79), "PoliClaim": (277, 0, 244, 295)},
    "RAVE": {"CT22": (126, 19, 23, 83), "PoliClaim": (278, 1, 243, 294)},
}


def labels_of(counts):
    return np.repeat([1, 0, 1, 0], counts), np.repeat([1, 1, 0, 0], counts)


@pytest.mark.parametrize("dataset", ["CT22", "PoliClaim"])
@pytest.mark.parametrize("method", RAVE_COUNTS)
def test_rave_table_2_follows_from_its_confusion_counts(method, dataset):
    gold, label = labels_of(RAVE_COUNTS[method][dataset])
    printed = published("RAVE", "2").set_index(["variant", "dataset"]).loc[method, dataset]
    assert [round(scores(gold, label)[metric], 4) for metric in METRICS] == printed[list(METRICS)].tolist()
    assert tuple(confusion(gold, label).values()) == RAVE_COUNTS[method][dataset]
    assert published_counts({**printed, "dataset": dataset}) == confusion(gold, label)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1), st.lists(st.integers(0, 1)))
def test_scores_are_scikit_learns_and_failed_rows_change_only_their_count(pairs, failed_gold):
    gold, label = map(list, zip(*pairs, strict=True))
    expected = precision_recall_fscore_support(gold, label, average="binary", zero_division=0)[:3]
    result = scores(gold + failed_gold, pd.Series(label + [None] * len(failed_gold), dtype="Int8"))
    assert [result[metric] for metric in METRICS] == pytest.approx([accuracy_score(gold, label), *expected])
    assert (result["n"], result["failed"], result["yes_rate"]) == (len(gold), len(failed_gold), np.mean(label))


def test_nothing_to_score_is_not_a_score_of_zero():
    assert math.isnan(scores([1, 0], [None, None])["f1"])
    assert math.isnan(auc([1, 1], [0.2, 0.9]))
    assert math.isnan(auc([1, 0], [None, None]))


def test_labels_of_another_length_are_refused():
    with pytest.raises(ValueError, match="3 gold labels and 1 predictions"):
        scores([1, 0, 1], [1])


def test_the_bootstrap_agrees_with_scipys_and_repeats():
    gold, label = labels_of(RAVE_COUNTS["RAVE"]["CT22"])

    def f1(gold, label, axis):
        return 2 * (gold * label).sum(axis) / (gold + label).sum(axis)

    expected = bootstrap((gold, label), f1, paired=True, method="percentile", random_state=1)
    assert interval(gold, label) == pytest.approx(tuple(expected.confidence_interval), abs=0.005)
    assert bootstrap_se(gold, label) == pytest.approx(expected.standard_error, rel=0.06)
    assert bootstrap_se(gold, label) == bootstrap_se(gold[::-1], label[::-1]) != bootstrap_se(gold, label, seed=1)


def test_pairing_sees_a_small_steady_gain_that_the_separate_intervals_hide():
    gold, worse = labels_of((120, 20, 30, 80))
    better = worse.copy()
    better[140:148] = 1
    paired = compare(gold, better, worse)
    assert (paired["wins"], paired["losses"], paired["mcnemar_p"]) == (8, 0, pytest.approx(2 / 2**8))
    assert paired["difference"]["accuracy"] == pytest.approx(8 / 250)
    assert paired["intervals"]["accuracy"][0] > 0
    assert interval(gold, better, "accuracy")[0] < interval(gold, worse, "accuracy")[1]


def test_a_comparison_uses_the_rows_that_both_labelled():
    paired = compare([1, 1, 0, 0], [1, None, 0, 1], [1, 0, None, 1])
    assert (paired["n"], paired["mcnemar_p"], paired["intervals"]["f1"]) == (2, 1.0, (0, 0))


def test_seeds_are_scored_apart_and_then_averaged():
    rows = pd.DataFrame({"id": list("abcd"), "gold": [1, 1, 1, 0], "probability": np.nan})
    result = over_seeds(pd.concat([rows.assign(seed=1, label=1), rows.assign(seed=2, label=[0, 0, None, 0])]))
    assert result["f1"] == pytest.approx((6 / 7 + 0) / 2)
    assert result["f1_sd"] == pytest.approx(6 / 7 / math.sqrt(2))
    assert result["always_yes_accuracy"] == pytest.approx((3 / 4 + 2 / 3) / 2)
    assert (result["seeds"], result["failed"], result["yes_rate"], result["commonest_answer"]) == (2, 1, 0.5, 1)


def test_the_interval_for_auc_agrees_with_a_bootstrap():
    rng, gold = np.random.default_rng(0), np.arange(300) % 3 > 0
    score = (gold + rng.normal(0, 1, 300)).round(1)  # with ties

    def area(positives, negatives, axis):
        return mannwhitneyu(positives, negatives, axis=axis).statistic / (200 * 100)

    expected = bootstrap((score[gold], score[~gold]), area, n_resamples=1000, method="percentile", random_state=1)
    assert auc_interval(gold, score) == pytest.approx(tuple(expected.confidence_interval), abs=0.008)
    assert np.mean(auc_interval(gold, score)) == pytest.approx(auc(gold, score))


def test_the_paired_interval_for_auc_agrees_with_a_bootstrap_where_the_single_ones_overlap():
    rng, gold = np.random.default_rng(0), np.arange(300) % 3 > 0
    score = (gold + rng.normal(0, 1, 300)).round(1)
    other = (score - 0.3 * gold + rng.normal(0, 0.3, 300)).round(1)

    def gap(positives, negatives, axis):
        ours, theirs = (mannwhitneyu(each[positives], each[negatives], axis=axis).statistic for each in (score, other))
        return (ours - theirs) / (200 * 100)

    classes = np.flatnonzero(gold), np.flatnonzero(~gold)
    expected = bootstrap(classes, gap, n_resamples=1000, method="percentile", random_state=1).confidence_interval
    difference, low, high = auc_difference(gold, score, other)
    assert difference == pytest.approx(auc(gold, score) - auc(gold, other))
    assert (low, high) == pytest.approx(tuple(expected), abs=0.005)
    assert low > 0 and auc_interval(gold, score)[0] < auc_interval(gold, other)[1]


def test_a_system_that_ranks_well_is_not_at_chance_whatever_its_labels():
    rows = pd.DataFrame({"id": range(40), "gold": [1, 0] * 20, "seed": 1, "label": 1, "probability": 1.0})
    tied, ranked = over_seeds(rows), over_seeds(rows.assign(log_odds=40.0 + rows["gold"]))
    assert (tied["auc"], tied["at_chance"], tied["usable"]) == (0.5, True, False)
    assert (ranked["auc"], ranked["at_chance"], ranked["usable"]) == (1, False, False)
