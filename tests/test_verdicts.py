"""Paired intervals and verdicts, on invented results whose true effects are known."""

import numpy as np
import pandas as pd
import pytest
from synthetic_results import answered, claims, empty_results, save_systems

from contextclaim_nb.lib.core.results import System
from contextclaim_nb.lib.evaluation.effects import Term, effect
from contextclaim_nb.lib.evaluation.hypotheses import HYPOTHESES
from contextclaim_nb.lib.evaluation.label_audit import accuracy_fall, on_the_labelling
from contextclaim_nb.lib.evaluation.saved import Saved, chance_notes
from contextclaim_nb.lib.evaluation.verdicts import judge
from contextclaim_nb.lib.reporting import findings, score_tables, verdict_plots, verdict_tables

ROWS = claims("ct22", ["dev", "dev_test", "test"], 400)
SUMMARY = "tiny summary"


def encoder(method, variant, context=SUMMARY, model="tiny"):
    return System("encoder", model, method, "" if method == "Baseline" else context, "ct22", "BERT", variant)


def right_with(chance, rng, rows=ROWS):
    return lambda: answered(rows, np.where(rng.random(len(rows)) < chance, rows["gold"], 1 - rows["gold"]))


def judged(folder, words):
    [hypothesis] = [each for each in HYPOTHESES if words in each.text]
    return judge(Saved(folder), hypothesis)


@pytest.mark.parametrize("seed_sd", [0, 0.04])
def test_the_interval_covers_a_true_effect_of_zero(seed_sd):
    rng, n = np.random.default_rng(0), 250
    index = pd.MultiIndex.from_arrays([range(n), [1] * n], names=["id", "gold"])
    covered = covered_by_items = 0
    for _ in range(100):
        hardness = rng.random((n, 1))
        systems = [np.where(rng.random((n, 1)) < 0.2, rng.random((n, 1)), hardness) for _ in "ab"]
        a, b = (pd.DataFrame(own < 0.75 + rng.normal(0, seed_sd, 3), index, dtype=float) for own in systems)
        both, items = (
            effect([Term(1, a, "a", "test", trained), Term(-1, b, "b", "test", trained)], "accuracy")
            for trained in (True, False)
        )
        covered += both.low <= 0 <= both.high
        covered_by_items += items.low <= 0 <= items.high
    assert 90 <= covered < 100
    assert (covered_by_items < 85) == bool(seed_sd)  # leaving out the seeds fails just when they matter


@pytest.mark.parametrize(
    ("with_context", "seeds", "label", "verdict", "why"),
    [
        (0.9, [1, 2, 3], "measured", "supported", ""),
        (0.68, [1, 2, 3], "measured", "contradicted", ""),
        (0.8, [1, 2, 3], "measured", "inconclusive", "too wide"),
        (0.9, [1], "measured", "inconclusive", "one seed"),
        (0.45, [1, 2, 3], "measured", "inconclusive", "tiny, ContextClaim (tiny summary) is at chance"),
        (0.9, [1, 2, 3], "demo", "inconclusive", "demo"),
    ],
)
def test_the_verdict_follows_the_evidence(tmp_path, with_context, seeds, label, verdict, why):
    rng = np.random.default_rng(0)
    systems = {encoder("Baseline", "Baseline"): 0.8, encoder("ContextClaim", "CC-M"): with_context}
    frames = {system: right_with(chance, rng) for system, chance in systems.items()}
    save_systems(empty_results(tmp_path, label), "encoders", frames, seeds)
    judgement = judged(tmp_path, "Context improves")
    assert judgement.verdict == verdict and why in judgement.reason
    assert [each.comparison.data for each in judgement.measurements] == ["CT22 dev_test", "CT22 test"]
    assert judged(tmp_path, "cannot replace").verdict == "not run"
    assert verdict_tables.stand_ins_of(judgement) == ["tiny for BERT", "tiny summary for Mistral's"]
    assert (judgement.rows_needed is None) == judgement.answered and round(judgement.published, 3) == 0.005


def test_chance_is_blamed_on_the_system_that_is_at_chance(tmp_path):
    rng, results = np.random.default_rng(0), empty_results(tmp_path, "measured")
    summary, extracts = encoder("ContextClaim", "CC-M"), encoder("ContextClaim", "", "extracts")
    save_systems(results, "encoders", {summary: right_with(0.8, rng), extracts: right_with(0.45, rng)})
    [note] = chance_notes(Saved(tmp_path).scores("encoders"))
    assert "tiny, ContextClaim (extracts) on CT22 test" in note and SUMMARY not in note

    save_systems(results, "encoders", dict.fromkeys([summary, encoder("Baseline", "Baseline")], right_with(0.45, rng)))
    assert judged(tmp_path, "Context improves").reason == "tiny is at chance"


def test_systems_are_compared_on_the_rows_that_both_labelled(tmp_path):
    labels = right_with(0.8, np.random.default_rng(0))()["label"]
    fewer = labels.mask((labels != ROWS["gold"]) & (ROWS.index % 2 == 0))  # it fails where it would be wrong
    frames = {encoder("Baseline", "Baseline"): labels, encoder("ContextClaim", "CC-M"): fewer}
    save_systems(empty_results(tmp_path), "encoders", {key: answered(ROWS, own) for key, own in frames.items()}, [1, 2])
    assert judged(tmp_path, "Context improves").effect.value == pytest.approx(0)


def test_errors_are_shared_out_by_kind_and_by_seed(tmp_path):
    rows = claims("ct22", ["test"], 100)
    wrong = iter([[0, 3, 4, 8], [0, 3, 9, 13]])  # rows 3, 4, 8, 9 and 13 are unverifiable
    frames = {encoder("ContextClaim", "CC-M"): lambda: answered(rows, rows["gold"] ^ rows.index.isin(next(wrong)))}
    save_systems(empty_results(tmp_path), "encoders", frames, [1, 2])
    assert judged(tmp_path, "false positives").effect.value == 3 / 4
    assert judged(tmp_path, "repeat across").effect.value == 2 / 4


def test_the_best_model_is_picked_on_dev(tmp_path):
    rng, results = np.random.default_rng(0), empty_results(tmp_path)
    on_dev = (ROWS["split"] == "dev").to_numpy()
    frames = {
        encoder("Baseline", "Baseline", model="good on dev"): right_with(np.where(on_dev, 0.95, 0.7), rng),
        encoder("Baseline", "Baseline", model="good on test"): right_with(np.where(on_dev, 0.7, 0.95), rng),
    }
    save_systems(results, "encoders", frames, [1, 2, 3])
    decoder = System("decoder", "chat", "Baseline", "", "ct22", "Llama3", "Baseline")
    save_systems(results, "decoders", {decoder: right_with(0.88, rng)}, [1, 2, 3])
    judgement = judged(tmp_path, "Encoders beat")
    assert judgement.verdict == "contradicted" and judgement.measurements[0].comparison.name.startswith("good on dev")


@pytest.mark.parametrize(("tiers", "verdict"), [([1.0], "inconclusive"), ([1.0, 0.5], "supported")])
def test_constant_credibility_gives_no_verdict_on_credibility(tmp_path, tiers, verdict):
    rng, results, rows = np.random.default_rng(0), empty_results(tmp_path), claims("ct22", ["test"], 400)
    frames = {
        System("rave", "chat", name, "web", "", "GPT-4o", name): right_with(chance, rng, rows)
        for name, chance in {"RAVE": 0.9, "Relevance only": 0.7}.items()
    }
    save_systems(results, "rave_signals", frames)
    results.save_stats("snippets", pd.DataFrame({"dataset": "ct22", "credibility": tiers, "n": 5, "source": "web"}))
    assert judged(tmp_path, "Credibility adds").verdict == verdict
    changes = pd.DataFrame([{"dataset": "ct22", "k": 3, "n": 400, "changed": 0, "source": "web"}])
    results.save_stats("credibility_changes", changes.assign(source="another index", changed=9 * (len(tiers) == 1)))
    assert judged(tmp_path, "Credibility adds").verdict == verdict  # another source says nothing of this one
    results.save_stats("credibility_changes", changes)
    assert judged(tmp_path, "Credibility adds").reason == "credibility changes nothing"


def test_recall_is_split_by_whether_a_sentence_has_an_entity(tmp_path):
    results, rows = empty_results(tmp_path), claims("policlaim", ["test"], 200)
    has_entity = rows.index < 100
    labels = rows["gold"] * (has_entity | (rows.index % 5 == 0))  # recall 1 with an entity, and 1/3 without
    save_systems(results, "rave", {System("rave", "chat", "RAVE", "web", "", "GPT-4o", "RAVE"): answered(rows, labels)})
    results.save_stats("entities", rows.assign(n_entities=has_entity.astype(int), model="chat"))
    judgement = judged(tmp_path, "Missing entities")
    assert (judgement.verdict, judgement.effect.value) == ("supported", pytest.approx(2 / 3))
    results.save_stats("entities", rows.assign(n_entities=1, model="chat"))
    assert judged(tmp_path, "Missing entities").reason == "one side has no items"

    save_systems(results, "baselines", {System("simple", "tagger", "Has an entity"): answered(rows, has_entity * 1)})
    save_systems(results, "votes", {System("votes", "GPT-4", "vote"): answered(rows, rows["gold"])})
    found = {each.comparison.name: each.effect.value for each in judged(tmp_path, "Missing entities").measurements}
    assert found == pytest.approx({"chat, RAVE, entities by tagger": 2 / 3, "GPT-4, vote, entities by tagger": 0})


def test_each_control_finds_its_own_rival(tmp_path):
    contexts = [SUMMARY, f"another claim's {SUMMARY}", "tiny blind summary", "extracts"]
    systems = [encoder("Baseline", "Baseline"), *(encoder("ContextClaim", "", context) for context in contexts)]
    save_systems(empty_results(tmp_path), "encoders", dict.fromkeys(systems, right_with(0.8, np.random.default_rng(0))))
    bags = [System("simple", "TF-IDF", "LR", trained_on=name) for name in ("ct22", "policlaim")]
    save_systems(empty_results(tmp_path), "baselines", dict.fromkeys(bags, right_with(0.7, np.random.default_rng(0))))
    frame = verdict_tables.controls(Saved(tmp_path)).frame.query("Data == 'CT22 test'")
    rivals = [name.split(" − ")[1].removeprefix("ContextClaim ") for name in frame["Comparison"]]
    assert rivals == ["Baseline"] * 4 + [f"({name})" for name in [*contexts[1:], "extracts"]] + ["TF-IDF, LR"]


@pytest.mark.parametrize(
    ("model", "n", "said"),
    [
        ("bert-base-uncased", 251, "yes: accuracy, precision; no: recall, F1"),
        ("bert-base-uncased", 250, ""),
        ("x", 251, ""),
    ],
)
def test_only_the_papers_own_model_on_a_whole_split_can_reproduce(tmp_path, model, n, said):
    # Published: accuracy .696, precision .696, recall .866, F1 .771. These give .709, .684, .946 and .794.
    rows = pd.DataFrame({"dataset": "ct22", "split": "test", "id": map(str, range(251)), "gold": [1] * 149 + [0] * 102})
    frame = answered(rows, [1] * 141 + [0] * 8 + [1] * 65 + [0] * 37).head(n)
    save_systems(empty_results(tmp_path), "encoders", {encoder("Baseline", "Baseline", model=model): frame})
    table = score_tables.table4(Saved(tmp_path)).frame
    assert "".join(table.get("Reproduces", pd.Series()).dropna()) == said


def flipped(rows, *wrong):
    return answered(rows, rows["gold"] ^ rows.index.isin(np.concatenate([list(part) for part in wrong])))


def test_splits_are_weighted_by_their_rows(tmp_path):
    rows = pd.concat([claims("ct22", ["dev_test"], 300), claims("ct22", ["test"], 100)], ignore_index=True)
    frames = {
        encoder("Baseline", "Baseline"): flipped(rows, range(300, 320)),
        encoder("ContextClaim", "CC-M"): answered(rows, rows["gold"]),
    }
    save_systems(empty_results(tmp_path), "encoders", frames, [1, 2])
    judgement = judged(tmp_path, "Context improves")
    on_dev_test, on_test = (each.effect.value for each in judgement.measurements)
    assert on_dev_test == 0 and judgement.effect.value == pytest.approx(on_test / 4)


def test_one_seed_borrows_the_largest_spread_of_its_kind_and_yields_to_several(tmp_path):
    rng, results, rows = np.random.default_rng(0), empty_results(tmp_path), claims("ct22", ["test"], 400)
    steady = flipped(rows, range(80))
    save_systems(results, "encoders", {encoder("Baseline", "Baseline"): steady}, [1, 2, 3])

    def add(system, *frames):
        with results.stage("encoders", whole=False) as save:
            for seed, frame in enumerate(frames):
                save(system, seed, frame, {})
        return judged(tmp_path, "Context improves")

    assert add(encoder("ContextClaim", "CC-M"), flipped(rows, range(60))).verdict == "supported"
    unsteady = [right_with(chance, rng, rows)() for chance in (0.7, 0.8, 0.9)]
    assert add(encoder("Baseline", "Baseline", model="other"), *unsteady).verdict == "inconclusive"
    judgement = add(encoder("ContextClaim", "CC-M", model="other"), *unsteady)
    assert {row["model"] for row in judgement.rows} == {"other"} and len(judgement.measurements) == 2
    alone = System("encoder", "tiny", "Context only", SUMMARY)
    save_systems(results, "encoders_context_only", {alone: lambda: right_with(rng.random(), rng, rows)()}, [1, 2, 3])
    in_controls = verdict_tables.controls(Saved(tmp_path)).frame["Effect high"].tolist()
    assert in_controls == [each.effect.high for each in judgement.measurements]


def test_cross_validation_decides_the_main_finding_and_can_rule_an_effect_out(tmp_path):
    results, pair = empty_results(tmp_path), [encoder("Baseline", "Baseline"), encoder("ContextClaim", "CC-M")]
    rng, everything = np.random.default_rng(0), claims("ct22", ["all"], 2000)
    save_systems(results, "encoders", {pair[0]: right_with(0.7, rng), pair[1]: right_with(0.9, rng)}, [1, 2])
    assert findings.on_context(Saved(tmp_path)).endswith("against a published +0.5: a real gain.")
    frames = {pair[0]: flipped(everything, range(400)), pair[1]: flipped(everything, range(20, 420))}
    save_systems(results, "cross_validation", frames, [1, 2])
    judgement = judged(tmp_path, "Context improves")
    assert (judgement.verdict, judgement.effect.rows) == ("no effect larger than 1 point", 2000)
    assert judgement.effect.detectable == pytest.approx(judgement.effect.high * 2.8 / 1.96, rel=0.01)
    tally, context, *others = findings.opening(Saved(tmp_path))
    assert "finds no effect larger than 1 point for 1" in tally and "by +0.0 points" in context and len(others) == 3


def test_a_verdict_on_rave_uses_the_calibrated_labels(tmp_path):
    rng, results, rows = np.random.default_rng(0), empty_results(tmp_path), claims("ct22", ["test"], 400)
    chances = {"RAVE": 0.9, "Text-only": 0.7, "Rand-K": 0.7, "Search-K": 0.7}
    frames = {
        System("rave", "chat", name, "", "", "GPT-4o", name): right_with(chances[name], rng, rows)() for name in chances
    }
    save_systems(results, "rave", {system: frame.assign(label=1) for system, frame in frames.items()})
    assert judged(tmp_path, "RAVE beats").reason == "chat misplaces its threshold"
    save_systems(results, "rave_calibrated", frames)
    judgement = judged(tmp_path, "RAVE beats")
    assert judgement.verdict == "supported" and len(judgement.measurements) == 3
    assert findings.on_rave(Saved(tmp_path)).startswith("Against simpler prompts")


def test_the_report_gives_the_uncalibrated_effect_beside_the_verdict(tmp_path):
    rng, results, rows = np.random.default_rng(0), empty_results(tmp_path), claims("ct22", ["test"], 400)
    systems = [System("rave", "chat", name, "", "", "Llama-3B", name) for name in ("RAVE", "Text-only")]
    good, poor = (right_with(chance, rng, rows)() for chance in (0.9, 0.7))
    save_systems(results, "rave", dict(zip(systems, (good, poor), strict=True)))
    plain = judged(tmp_path, "small open model")
    assert plain.effect.low > 0 and plain.uncalibrated is None
    save_systems(results, "rave_calibrated", dict(zip(systems, (poor, good), strict=True)))
    judgement, saved = judged(tmp_path, "small open model"), Saved(tmp_path)
    assert judgement.verdict == "contradicted" and judgement.uncalibrated == plain.effect
    points = f" {100 * plain.effect.value:+.1f}"
    assert points in findings.on_rave(saved) and any(points in note for note in verdict_tables.verdicts(saved).notes)


@pytest.mark.parametrize(
    "judge_of, words, chance, verdict, reason",
    [
        ("GPT-4o", "RAVE beats", 0.9, "inconclusive", "it is not yet compared with Rand-K or Search-K"),
        ("Llama-3B", "small open model", 0.9, "inconclusive", "it is not yet compared with Search-K"),
        ("GPT-4o", "RAVE beats", 0.62, "contradicted", ""),
    ],
)
def test_one_rival_can_contradict_a_finding_about_several_but_not_support_it(
    tmp_path, judge_of, words, chance, verdict, reason
):
    rng, rows = np.random.default_rng(0), claims("ct22", ["test"], 400)
    chances = {"RAVE": chance, "Text-only": 0.78}
    frames = {
        System("rave", "chat", name, "", "", judge_of, name): right_with(chances[name], rng, rows) for name in chances
    }
    save_systems(empty_results(tmp_path), "rave", frames)
    judgement = judged(tmp_path, words)
    assert (judgement.verdict, judgement.reason) == (verdict, reason)
    assert findings.on_rave(Saved(tmp_path)).startswith("Against Text-only, RAVE changes the F1 of chat")
    left_out = "leaves out Search-K." if judge_of == "Llama-3B" else "leaves out Rand-K and Search-K."
    for draw in (verdict_tables.verdicts, verdict_plots.forest):
        assert any(note.endswith(left_out) for note in draw(Saved(tmp_path)).notes)


def test_a_cue_is_set_against_its_own_context_or_else_the_baseline(tmp_path):
    contexts = ["extracts", "empty context", "extracts with a 60% cue", "notes from a file with a 90% cue"]
    systems = [encoder("Baseline", "Baseline"), *(encoder("ContextClaim", "", context) for context in contexts)]
    frame = right_with(0.8, np.random.default_rng(0), claims("ct22", ["test"], 100))
    save_systems(empty_results(tmp_path), "encoders", dict.fromkeys(systems, frame))
    table = verdict_tables.controls(Saved(tmp_path)).frame
    assert [name.replace("ContextClaim ", "").removeprefix("tiny, ") for name in table["Comparison"]] == [
        "(extracts) − Baseline",
        "(extracts) − (empty context)",
        "(empty context) − Baseline",
        "(extracts with a 60% cue) − (extracts)",
        "(notes from a file with a 90% cue) − Baseline",
    ]


@pytest.mark.parametrize(("on_test", "said"), [(0.9, "has probably changed"), (0.6, "harder"), (0.75, "remains open")])
def test_the_audit_tells_a_change_of_tweets_from_a_change_of_labelling(tmp_path, on_test, said):
    rng, results, rows = np.random.default_rng(0), empty_results(tmp_path), claims("ct22", ["dev_test", "test"], 400)
    later = (rows["split"] == "test").to_numpy()
    hard = rows.index % 400 < np.where(later, 200, 40)  # the model is wrong on half of these, and on no others
    save_systems(results, "encoders", {encoder("Baseline", "Baseline"): flipped(rows, rows.index[hard][::2])}, [1, 2])
    results.save_stats("traits", rows.assign(first_person=hard * 1, number=0, link=0))
    fall = accuracy_fall(Saved(tmp_path))
    assert (fall.effect.value, fall.from_mix) == pytest.approx((0.2, 0.2))
    assert "untested" in on_the_labelling(Saved(tmp_path), "ct22")[0]
    answers, text_only = right_with(np.where(later, on_test, 0.75), rng, rows)(), System("rave", "chat", "Text-only")
    save_systems(results, "rave", {text_only: answers[later]})
    save_systems(results, "rave_dev", {text_only: answers[~later]})
    assert said in on_the_labelling(Saved(tmp_path), "ct22")[0]
