"""The evaluation counts what `score` sees, before and after."""

import math
from dataclasses import replace

import pandas as pd
import pytest

import ffnmem
from ffnmem import Evaluation, Fact, Rewrite
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.model.prompts import encode, excerpts

CORPUS = bundled_corpus()[:2]
QUICK = {
    "corpus": CORPUS,
    "prefixes": 1,
    "steps": 3,
    "held_out": ["The capital of Peru is Lima."],
    "generate": 2,
}
REWRITES = [
    Rewrite(
        Fact("The capital of [X] is", old, subject=subject, paraphrases=["[X] has its capital in"]),
        new,
        neighbors=["The Louvre is in", Fact("The capital of Italy is", "Rome")],
    )
    for subject, old, new in [
        ("France", "Paris", "New Delhi"),
        ("Spain", "Madrid", "Rome"),
        ("Peru", "Lima", "Oslo"),
    ]
]


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_every_number_is_what_the_model_gives(tiny, oracle, architecture):
    model, rewrite = tiny(architecture), REWRITES[0]
    edit = ffnmem.erase(model, [(layer, neuron) for layer in (0, 1) for neuron in range(30)])
    found = ffnmem.evaluate_edit(model, edit, rewrite, corpus=CORPUS, generate=4)
    wanted = [rewrite.new_fact, *rewrite.neighbors]
    rivals = [rewrite.fact, *(replace(fact, answer="New Delhi") for fact in rewrite.neighbors)]

    def check(when):
        tables = [ffnmem.score(model, facts) for facts in (wanted, rivals)]
        own, other = (
            table["logprob"] / [len(prompt.targets) for prompt in encode(model, facts)]
            for table, facts in zip(tables, (wanted, rivals), strict=True)
        )
        assert found.prompts[f"success_{when}"].tolist() == (own > other).tolist()
        assert found.prompts[f"prob_{when}"].tolist() == pytest.approx(tables[0]["prob"].tolist(), rel=1e-3)
        assert found.prompts[f"rank_{when}"].tolist() == tables[0]["rank"].tolist()
        return tables[0]["prediction"]

    before = check("before")
    with edit.applied(model):
        assert found.prompts["changed"].tolist() == (check("after") != before).tolist()
    assert found.prompts["kind"].tolist() == ["rewrite", "paraphrase", "neighbor", "neighbor"]
    assert found.failed == [rewrite.fact.id]
    assert "didn't take" in repr(found)

    texts = [text for text in excerpts(model, CORPUS, predict=True) if text.answer]
    loss = -sum(oracle(architecture).of(text) for text in texts) / sum(len(text.answer) for text in texts)
    assert found.loss["loss_before"].item() == pytest.approx(loss.item(), abs=1e-4)
    assert found.loss["loss_after"].item() != pytest.approx(loss.item(), abs=1e-4)
    [(old, new)] = found.texts[["before", "after"]].to_numpy()
    assert old != new
    assert old.startswith("The capital of France is")


def test_an_edit_of_nothing_changes_nothing(tiny):
    found = ffnmem.evaluate_edit(
        tiny("gpt2"), ffnmem.erase(tiny("gpt2"), []), REWRITES, corpus=CORPUS, generate=0
    )
    assert found.summary["before"].tolist() == pytest.approx(found.summary["after"].tolist())
    already_rome = found.prompts.iloc[7]
    assert (already_rome["answer"], already_rome["success_after"]) == ("Rome", True)
    assert found.texts.empty


def test_the_score_is_the_harmonic_mean_of_means_over_rewrites():
    rows = [("a", "rewrite", 1), ("a", "paraphrase", 1), ("a", "paraphrase", 0), ("a", "neighbor", 1)]
    rows += [("b", "rewrite", 1), ("b", "paraphrase", 1), *[("b", "neighbor", 0)] * 5]
    prompts = pd.DataFrame(rows, columns=["fact", "kind", "success_after"]).assign(
        edit="one", success_before=False, rank_before=2, rank_after=1, changed=True, earlier=False
    )
    prompts[[f"{name}generated_{when}" for name in ("", "rival_") for when in ("before", "after")]] = False
    loss = pd.DataFrame({"loss_before": [1.0], "loss_after": [1.5]})
    summary = Evaluation(prompts, loss, pd.DataFrame()).summary.set_index("measure")
    assert summary["after"][["efficacy", "paraphrase", "neighborhood", "loss"]].tolist() == [100, 75, 50, 1.5]
    assert summary.loc["score"].tolist() == pytest.approx([0, 3 / (1 / 100 + 1 / 75 + 1 / 50), 0, 75, 2])
    without = Evaluation(prompts[prompts["kind"] != "neighbor"], loss, pd.DataFrame())
    assert math.isnan(without.summary.set_index("measure")["after"]["score"])


def test_trying_edits_equals_making_each_alone_also_in_a_run(tiny, tmp_path):
    model, groups = tiny("llama"), [REWRITES[0], REWRITES[1:]]
    tried = ffnmem.try_edits(model, groups, method="memit", **QUICK)
    assert tried.loss["facts"].tolist() == [1, 2]
    alone = ffnmem.edit(model, REWRITES[1:], method="memit", corpus=CORPUS, prefixes=1, steps=3)
    expected = ffnmem.evaluate_edit(model, alone, REWRITES[1:], corpus=QUICK["held_out"], generate=0).prompts
    pd.testing.assert_frame_equal(tried.prompts[4:].reset_index(drop=True), expected, rtol=1e-2)
    chunked = ffnmem.Run(tmp_path).table("edits", ffnmem.try_edits, model, groups, method="memit", **QUICK)
    pd.testing.assert_frame_equal(chunked.summary, tried.summary, rtol=1e-3)


def test_figures_show_the_rows(tiny):
    tried = ffnmem.try_edits(tiny("gpt2"), REWRITES, **QUICK)
    labels = [
        label.get_text() for label in ffnmem.plot.edit_answers(tried.prompts, count=5).get_yticklabels()
    ]
    assert (len(labels), labels[0]) == (5, "The capital of France is → New Delhi")
    efficacy = tried.summary.set_index("measure")["after"]["efficacy"]
    assert ffnmem.plot.edit_scores(tried.summary).patches[1].get_height() == efficacy
    stacked = pd.concat(tried.summary.assign(layer=layer) for layer in (10, 2))
    assert [tick.get_text() for tick in ffnmem.plot.edit_scores(stacked, by="layer").get_xticklabels()] == [
        "2",
        "10",
    ]
    with pytest.raises(ValueError, match="summary"):
        ffnmem.plot.edit_scores(tried.prompts)


def test_an_insertion_succeeds_only_as_the_top_answer(tiny):
    model, fact = tiny("gpt2"), REWRITES[0].fact
    found = ffnmem.evaluate_edit(model, ffnmem.erase(model, [(0, 0)]), Rewrite(fact, "Paris", insertion=True))
    own = found.prompts[found.prompts["kind"] != "neighbor"]
    assert (own["rank_after"] > 1).all()
    assert found.summary.set_index("measure").loc["efficacy", ["before", "after"]].tolist() == [0, 0]
    assert own["rival_prob_after"].isna().all()
