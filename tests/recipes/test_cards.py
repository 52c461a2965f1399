import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ffnmem
from ffnmem import Fact
from ffnmem.memories import labels
from ffnmem.model.prompts import first_prompt
from tests import planted

FACT = Fact("The <i>capital</i> of France is", "Paris")
CORPUS = ["a <script>alert(1)</script> b", 'x "><img src=x> $1 & $2', "法国的首都是巴黎。"]
PAIRS = [(2, 3), (0, 11), (1, 4), (1, 5), (2, 6)]


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_a_card_holds_the_effect_of_its_neuron_alone(tiny, architecture):
    model = tiny(architecture)
    cards = ffnmem.neuron_cards(model, PAIRS, FACT, corpus=CORPUS)
    row = cards.neurons.iloc[1]
    assert row["prob_zeroed"] == pytest.approx(
        ffnmem.ablate(model, FACT, PAIRS[1:2])["prob_after"][0], rel=1e-3
    )
    assert row["prob_doubled"] == pytest.approx(
        ffnmem.amplify(model, FACT, PAIRS[1:2])["prob_after"][0], rel=1e-3
    )
    np.testing.assert_allclose(
        cards.triggers["activation"], ffnmem.find_triggers(model, PAIRS, CORPUS, top_k=5)["activation"]
    )
    assert re.findall(r"Layer (\d+), neuron (\d+)", repr(cards)) == [(str(i), str(n)) for i, n in PAIRS]


def test_a_gated_neuron_is_shown_on_the_side_that_the_fact_uses(tiny):
    cards = ffnmem.neuron_cards(tiny("llama"), PAIRS, FACT, corpus=CORPUS, top_k=1)
    assert set(cards.neurons["sign"]) == {-1, 1}
    assert list(np.sign(cards.triggers["activation"])) == list(np.sign(cards.neurons["activation"]))


@pytest.mark.parametrize("fact", [FACT, None])
def test_text_stays_text_in_a_report(tiny, tmp_path, fact):
    run = ffnmem.Run(tmp_path)
    cards = run.table("cards", ffnmem.neuron_cards, tiny("gpt2"), PAIRS, fact, corpus=CORPUS, top_k=50)
    cards.neurons["triggers_hold"] = True
    block = cards._repr_html_()
    assert set(re.findall(r"<(\w+)", block)) <= {"div", "span", "style", "b", "br"}
    text = html.unescape(re.sub("<[^>]*>", "", block))
    fired = cards.triggers.query("activation > 0")
    assert all(context in text for context in fired["context"])
    assert "<script>" in text
    assert block.count('class="card-trigger"') == len(fired)
    run.html("cards", cards)
    assert block in run.report().read_text("utf-8")


def test_a_neuron_that_never_fires_has_no_triggers_to_show(tiny):
    model = tiny("gpt2")
    with model.network.hooks([("up", 2, lambda x: x - 100)]):
        cards = ffnmem.neuron_cards(model, PAIRS[:1], corpus=CORPUS)
    assert "No token of the corpus fires it" in cards._repr_html_()
    assert 'class="card-trigger"' not in cards._repr_html_()


def test_too_many_cards_are_refused(tiny, monkeypatch):
    monkeypatch.setattr("ffnmem.recipes.cards.MOST_CARDS", 4)
    with pytest.raises(ValueError, match="1 to 4 neurons"):
        ffnmem.neuron_cards(tiny("gpt2"), PAIRS)


def test_labels_name_the_planted_subject_and_seldom_hold_for_noise(made):
    model = made("planted")
    idle = sorted(
        {(planted.LAYER, n) for n in range(256)} - {p for f in planted.FACTS for p in planted.neurons(f)}
    )
    own = [planted.neurons(fact)[0] for fact in planted.FACTS[::15]]
    options = {"bank": planted.FACTS, "corpus": ["Farmer Ada"]}
    at_subject = pd.DataFrame(own, columns=["layer", "neuron"]).assign(role="subject")
    found = ffnmem.neuron_cards(model, at_subject, **options).neurons["label"]
    for label, fact in zip(found, planted.FACTS[::15], strict=True):
        assert label.startswith(f"fires for {fact.subject} far more than")
    # On one fact's cards, a label that names some other subject would only mislead.
    table = ffnmem.neuron_cards(model, at_subject, planted.FACTS[0], **options).neurons
    assert table["label"].tolist() == [found[0]] + ["unexplained"] * (len(own) - 1)
    assert table["falls"][0].startswith("'apples' -")
    # With subjects, relations and answers dealt at random, no group means anything.
    rng = np.random.default_rng(0)
    dealt = [
        Fact(
            f"{f.prompts[rng.integers(4)].replace('Farmer', 'the')} Farmer",
            planted.FRUITS[rng.integers(6)],
            subject="Farmer",
            relation=str(rng.integers(5)),
            id=f.id,
        )
        for f in planted.FACTS
    ]
    noise = ffnmem.neuron_cards(model, idle, bank=dealt, corpus=["Farmer Ada"]).neurons
    assert (noise["label"] == "unexplained").mean() > 0.85


def test_a_label_is_found_at_its_role_and_must_hold_on_other_subjects(tiny, monkeypatch):
    bank = [replace(fact, paraphrases=()) for fact in ffnmem.load_facts("bundled", language="en")]
    french = {"France", *(fact.subject for fact in bank if fact.answer == "France")}

    def activations(model, prompts, pairs):
        """Neuron 0 fires at French subjects, 1 at the answers of capitals, and 2 at France and Peru."""
        rows = [
            [[f.subject in french, 0], [0, f.relation == "capital"], [f.subject in ("France", "Peru"), 0]]
            for f in (prompt.fact for prompt in prompts)
        ]
        return np.swapaxes(rows, 0, 1) + np.random.default_rng(0).normal(0, 0.02, (3, len(rows), 2))

    for name in ("_cached", "_read"):
        monkeypatch.setattr(labels, name, activations)
    model = tiny("gpt2")
    about = first_prompt(model, bank[0])
    found = labels.labels(model, np.array(PAIRS[:3]), bank, [""] * 3, about)["label"].tolist()
    assert re.match("fires for subjects tied to (France|French)$", found[0])
    assert found[1:] == ["fires for facts of the relation capital", "unexplained"]
    assert (
        labels.labels(model, np.array(PAIRS[:3]), bank, ["subject"] * 3, about)["label"][1] == "unexplained"
    )


def test_a_projection_is_shown_only_where_it_predicts_the_measured_effect(tiny):
    top, low = ([(layer, n) for n in range(12)] for layer in (2, 0))
    holds = ffnmem.neuron_cards(tiny("gpt2"), top + low, FACT, corpus=CORPUS).neurons["projection_holds"]
    assert holds[:12].mean() > 0.8 > 0.4 > holds[12:].mean()


def test_a_corpus_is_scanned_once_for_all_neurons(tiny, monkeypatch):
    model = tiny("gpt2")
    ffnmem.neuron_cards(model, PAIRS[:1], corpus=CORPUS, top_k=1)
    monkeypatch.setattr("ffnmem.recipes.cards.find_triggers", None)
    found = ffnmem.neuron_cards(model, PAIRS[1:2], corpus=CORPUS, top_k=1).triggers
    pd.testing.assert_frame_equal(
        found, ffnmem.find_triggers(model, PAIRS[1:2], CORPUS, top_k=1, shading=True), atol=1e-4
    )
