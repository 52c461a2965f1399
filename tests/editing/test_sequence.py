"""Edits in sequence keep one another, and the evaluation goes by what the model writes."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ffnmem
from ffnmem import Edit, Fact, Rewrite
from ffnmem.editing.generated import _gives
from ffnmem.editing.neighbors import Neighbors
from ffnmem.model.prompts import first_prompt
from tests import planted
from tests.editing.test_methods import FARM_TEXT, FRANCE, QUICK, regrown

ON_FARM = {"corpus": FARM_TEXT, "prefixes": 2}
REWRITES = [regrown(planted.FACTS[number]) for number in (0, 12, 31)]


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    return ffnmem.load_model(planted.save(tmp_path_factory.mktemp("farm")))


@pytest.fixture(scope="module")
def three(farm):
    made = ffnmem.edit(farm, REWRITES[0], layers=planted.LAYER, **ON_FARM)
    for rewrite in REWRITES[1:]:
        made = ffnmem.edit(farm, rewrite, after=made, **ON_FARM)
    return made


def answers(model, made, rewrites):
    with made.applied(model):
        return [ffnmem.score(model, rewrite.fact)["prediction"][0] for rewrite in rewrites]


def test_one_edit_holds_all_and_gives_each_key_its_own_target(farm, three):
    assert (three.rewrites, three.layers, three.failed) == (tuple(REWRITES), [planted.LAYER], ())
    assert answers(farm, three, REWRITES) == [rewrite.new_answer for rewrite in REWRITES]
    update = three.updates[planted.LAYER]
    torch.testing.assert_close(update.activations @ update.keys, torch.eye(3), atol=0.02, rtol=0)


def test_a_second_edit_of_a_fact_replaces_the_first_and_one_of_its_subject_joins_it(farm, three):
    again = regrown(REWRITES[0].new_fact)
    replaced = ffnmem.edit(farm, again, after=three, **ON_FARM)
    assert replaced.rewrites == (*REWRITES[1:], again)
    alone = ffnmem.edit(farm, again, layers=planted.LAYER, **ON_FARM).updates[planted.LAYER]
    assert torch.equal(replaced.updates[planted.LAYER].values[2:], alone.values)

    beside = regrown(planted.FACTS[1])
    assert beside.fact.subject == again.fact.subject
    joined = ffnmem.edit(farm, beside, after=replaced, **ON_FARM)
    assert answers(farm, joined, joined.rewrites) == [r.new_answer for r in (*replaced.rewrites, beside)]


def test_a_saved_edit_continues_as_the_original_does_to_the_bit(farm, three, tmp_path):
    loaded = Edit.load(three.save(tmp_path / "edit"))
    assert (loaded.rewrites, loaded.subjects, loaded.taken) == (three.rewrites, three.subjects, three.taken)
    hashes = set()
    for earlier in (three, loaded):
        with ffnmem.edit(farm, regrown(planted.FACTS[50]), after=earlier, **ON_FARM).applied(farm):
            hashes.add(farm.weights_hash())
    assert len(hashes - {three.weights_hash}) == 1
    assert farm.weights_hash() == three.weights_hash


def test_a_rewrite_survives_its_record():
    asked = Fact("Where is [X]?", "Paris", subject="Louvre", aliases=["巴黎"], id="own").with_subject("Orsay")
    tests = {"neighbors": ["Lyon is in"], "portability": [replace(asked, id="next")]}
    rewrite = Rewrite(asked, "Rome", new_aliases=["Roma"], case="c", **tests)
    assert Rewrite.from_record(rewrite.as_record()) == rewrite


def test_with_another_method_every_fact_is_taught_again(farm, three):
    rewrite = regrown(planted.FACTS[50])
    made = ffnmem.edit(farm, rewrite, after=three, method="neurons", k=3, corpus=FARM_TEXT)
    assert (made.method, made.subjects, made.rewrites) == ("neurons", (), (*REWRITES, rewrite))
    changed = {(layer, int(n)) for layer, update in made.updates.items() for n in update.neurons}
    assert changed == {pair for r in made.rewrites for pair in planted.neurons(r.fact)}


def test_what_cannot_be_continued_says_why(farm, tiny, three):
    old = Edit.load(Path(__file__).with_name("format_1.safetensors"))
    causes = [
        (old, "format 1"),
        (ffnmem.erase(farm, []), "erase"),
        ("file", "takes an Edit"),
        (three, "other weights"),
    ]
    for after, cause in causes:
        with pytest.raises(ValueError, match=cause):
            ffnmem.edit(tiny("gpt2"), FRANCE, after=after)


def test_a_lost_edit_is_reported_by_the_evaluation_and_by_the_next_edit(farm, three, caplog):
    update = three.updates[planted.LAYER]
    spoilt = replace(update, values=update.values * torch.tensor([[0.0], [1], [1]]))
    made, first = replace(three, updates={planted.LAYER: spoilt}), REWRITES[0].fact.id
    found = ffnmem.evaluate_edit(farm, made, REWRITES[2], corpus=FARM_TEXT)
    assert (found.lost, found.failed) == ([first], [])
    assert found.summary.set_index("measure").loc["retention", ["after", "n"]].tolist() == [50, 2]
    assert f"lost: {first}" in repr(found)
    assert ffnmem.evaluate_edit(farm, three, corpus=FARM_TEXT).lost == []
    assert ffnmem.edit(farm, regrown(planted.FACTS[50]), after=made, **ON_FARM).lost == (first,)
    assert "undid 1 of the earlier" in caplog.text


def test_the_controls_show_the_harm_of_an_edit_that_has_no_neighbours(farm, three):
    alone = Rewrite(replace(REWRITES[0].fact, paraphrases=()), REWRITES[0].new_answer)
    options = {"corpus": FARM_TEXT, "controls": planted.FACTS}
    found = ffnmem.evaluate_edit(farm, three, alone, **options)
    assert found.summary["measure"][0] == "efficacy_generated"
    assert found.summary[["before", "after"]][:4].to_numpy().tolist() == [
        [0, 100],
        [0, 100],
        [100, 100],
        [0, 0],
    ]
    everything = ffnmem.erase(farm, [pair for fact in planted.FACTS for pair in planted.neurons(fact)])
    assert len(ffnmem.evaluate_edit(farm, everything, alone, **options).harmed) > 0


def test_no_control_is_both_preserved_and_a_judge(tiny):
    kept, judges = (Neighbors(tiny("gpt2"), [FRANCE], None, held_out=held) for held in (False, True))
    judged = judges.completed(FRANCE)
    for preserved, used in [
        (kept.subjects(FRANCE.fact), [fact.subject for fact in judged.neighbors]),
        (kept.wordings(FRANCE.fact), judged.fact.paraphrases),
    ]:
        assert min(len(preserved), len(used)) >= 3
        assert set(preserved).isdisjoint(used)


def test_consequences_are_asked_once_for_a_case_and_scored_by_kind(farm, three):
    held, untouched = (
        replace(f, paraphrases=()) for f in (REWRITES[1].new_fact, regrown(planted.FACTS[50]).new_fact)
    )
    following = [replace(held, relation="multi_hop"), replace(untouched, relation="Reversed_Relation")]
    case = [replace(rewrite, portability=following, case="one") for rewrite in REWRITES[:2]]
    found = ffnmem.evaluate_edit(farm, three, case, corpus=FARM_TEXT, generate=0)
    assert found.prompts["kind"].value_counts()[["multi_hop", "reversed"]].tolist() == [1, 1]
    assert found.summary.set_index("measure")["after"][["multi_hop", "reversed"]].tolist() == [100, 0]


@pytest.mark.parametrize(
    ("prompt", "text", "given"),
    [
        ("The capital of [X] is", " berlin.", True),
        ("The capital of [X] is", " Berliner", False),
        ("The capital of [X] is", " Madrid, not Berlin", False),
        ("What is the capital of [X]?", "The capital of Spain is Berlin.", True),
        ("What is the capital of [X]?", "It is Berlin.", True),
        ("What is the capital of [X]?", "The capital of Germany is Berlin.", False),
    ],
)
def test_a_text_gives_the_answer_only_as_whole_words_about_the_subject(tiny, prompt, text, given):
    model = tiny("gpt2")
    assert _gives(model, first_prompt(model, Fact(prompt, "Berlin", subject="Spain")), text) == given


def test_rewrites_added_at_the_end_reuse_the_saved_batches(tiny, tmp_path):
    rewrites = [Rewrite(FRANCE.fact.with_subject(name), "Rome") for name in ("Peru", "Spain", "Chile")]
    rows = []
    for count in (2, 3):
        options = QUICK | {"steps": 2, "batch_size": 1, "on_batch": rows.append}
        made, curve = ffnmem.edit_in_batches(tiny("gpt2"), rewrites[:count], tmp_path, **options)
    assert [row["edits"] for row in rows] == curve["edits"].tolist() == [1, 2, 3]
    assert (made.method, len(list(tmp_path.glob("chunks/*/*.safetensors")))) == ("memit", 1)
    assert ffnmem.plot.edit_retention(curve).lines[0].get_ydata().tolist() == curve["mean"].tolist()
