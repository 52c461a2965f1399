from dataclasses import replace

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ffnmem
from ffnmem import Fact, Rewrite, Scale
from ffnmem.editing.targets import _with_frame
from ffnmem.engine.batches import run
from ffnmem.engine.variants import Variant
from ffnmem.interventions.generation import Refusal, says
from ffnmem.model import chat
from ffnmem.model.alignment import matching
from ffnmem.model.prompts import encode, first_prompt
from ffnmem.model.vocabulary import Vocabulary
from ffnmem.recipes.asking import fact_for
from tests import tiny as tiny_models

SMOL, GPT2, CHINESE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-chinese",
)
AUSTRALIA = Fact("What is the capital of Australia?", "Canberra", subject="Australia")
FRANCE = Fact("What is the capital of France?", "Paris", subject="France")
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}a:\n"
    "{% if not enable_thinking %}/{% endif %}"
)
EVERYTHING = [(layer, neuron) for layer in range(3) for neuron in range(48)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_models.save("llama", tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def scripted(folder, monkeypatch):
    """A tiny chat model whose every reply is `model.says`, with a list of the inputs that it was given."""
    model = ffnmem.load_model(folder)
    model.says, model.asked = "The capital of France is Paris.", []
    monkeypatch.setattr(
        chat, "_write", lambda _, inputs, n: model.asked.extend(inputs) or [model.says] * len(inputs)
    )
    return model


def shown(model, fact):
    return model.vocabulary.text(first_prompt(model, fact).ids[: first_prompt(model, fact).answer[0] + 1])


def test_replies_and_probabilities_equal_plain_transformers(real, oracle, monkeypatch):
    monkeypatch.setattr(chat, "_REPLY_TOKENS", 12)
    facts = [AUSTRALIA, Fact("Who founded Microsoft?", "Bill Gates", subject="Microsoft")]
    table, judge = ffnmem.score(real(SMOL), facts), oracle(SMOL)
    starts = ["The capital of Australia is", "Microsoft was founded by"]
    for fact, start, row in zip(facts, starts, table.itertuples(), strict=True):
        turn = judge.tokenizer.apply_chat_template(
            [{"role": "user", "content": fact.prompt}], add_generation_prompt=True
        )["input_ids"]
        ids = judge.model.generate(torch.tensor([turn]), do_sample=False, max_new_tokens=10)[0, len(turn) :]
        assert row.reply.startswith(judge.tokenizer.decode(ids, skip_special_tokens=True))
        expected = judge.logprob(*judge.encode(judge.tokenizer.decode(turn) + start, f" {fact.answer}"))
        assert row.logprob == pytest.approx(expected.item(), abs=1e-3)
    assert list(table["correct"]) == [True, False]
    assert list(table["against"].fillna("")) == ["", "Steve Ballmer"]
    assert says(real(SMOL), AUSTRALIA) == "Canberra"
    asked = fact_for(real(SMOL), AUSTRALIA.prompt, None, None)
    assert (asked.fact.answer, asked.fact.relation, asked.own_answer) == ("Canberra", "capital", False)


def test_the_template_takes_a_system_prompt_and_thinking_is_off(folder):
    fact, question = replace(FRANCE, reply="In [X] it is"), "u: What is the capital of France?\na:\n"
    models = [
        ffnmem.load_model(folder, **one)
        for one in ({}, {"system": "Hi"}, {"thinking": True}, {"chat": False})
    ]
    assert [shown(model, fact) for model in models] == [
        f"{question}/In France it is",
        f"s: Hi\n{question}/In France it is",
        f"{question}In France it is",
        "<s>Q: What is the capital of France?\nA: In France it is",
    ]
    assert len({model.fingerprint() for model in models}) == 4
    assert ffnmem.load_model(**models[1].recipe).fingerprint() == models[1].fingerprint()


@pytest.mark.parametrize("options", [{"chat": True}, {"system": "Hi"}, {"chat": "yes"}])
def test_chat_options_need_a_template(tiny_folder, options):
    with pytest.raises(ValueError, match="chat"):
        ffnmem.load_model(tiny_folder("gpt2"), **options)


def test_a_base_model_gets_a_frame_in_the_language_of_the_question(tiny):
    assert shown(tiny("gpt2"), Fact("法国的首都是哪里？", "巴黎", reply="")) == "问：法国的首都是哪里？\n答："
    assert shown(tiny("gpt2"), Fact("Where? [Y]", "Paris")) == "Where?"
    assert (
        first_prompt(tiny("roberta"), FRANCE).sentence == "Q: What is the capital of France?\nA:\0\0\0\0\0\0."
    )


def test_a_reply_is_the_plain_models_whatever_is_in_force(folder):
    plain = ffnmem.score(model := ffnmem.load_model(folder), FRANCE).reply[0]
    assert (
        ffnmem.generate(model, [FRANCE, FRANCE.prompt], max_tokens=48).before.str.strip().tolist()
        == [plain] * 2
    )
    for change in (Scale(EVERYTHING), ffnmem.erase(model, EVERYTHING)):
        with ffnmem.applied(fresh := ffnmem.load_model(folder), change):
            assert ffnmem.score(fresh, FRANCE).reply[0] == plain
            assert ffnmem.generate(fresh, FRANCE, max_tokens=48).before[0].strip() != plain


def test_swaps_and_lead_ins_keep_the_frame_and_write_no_new_reply(scripted):
    varied = FRANCE.with_lead_in("Hi. ").with_subject("Peru").with_answer("Lima")
    assert shown(scripted, varied) == "u: Hi. What is the capital of Peru?\na:\n/The capital of Peru is"
    assert ffnmem.score(scripted, [FRANCE, varied]).reply.isna().tolist() == [False, True]
    ffnmem.trace(scripted, replace(FRANCE, aliases=["Lutetia"], against="Lyon"), swap="Italy", by_role=True)
    assert len(scripted.asked) == 1


def test_aliases_and_rivals_are_scored_at_one_place(scripted):
    scripted.says = "France has Lutetia."
    fact = replace(FRANCE, aliases=["Lutetia"], against="Lyon")
    row = ffnmem.score(scripted, fact).iloc[0]
    alone = ffnmem.score(
        scripted, [Fact(FRANCE.prompt, a, reply="France has") for a in ("Paris", "Lutetia", "Lyon")]
    )
    assert row.prob == pytest.approx(alone.prob[:2].sum(), rel=1e-4)
    assert row.margin == pytest.approx(row.logprob - alone.logprob[2], abs=1e-4)


def test_a_refusal_is_reported_as_one(scripted, caplog, monkeypatch):
    scripted.says = "I'm sorry, but I can't say."
    assert ffnmem.score(scripted, FRANCE).refused[0]
    assert "refuses or gives no answer to 1 of 1" in caplog.text
    with pytest.raises(ValueError, match=r"refuses to answer.*--answer"):
        fact_for(scripted, "Who founded Rome?", None, None)
    monkeypatch.setattr("ffnmem.interventions.generation.written", lambda *_: [scripted.says])
    assert isinstance(says(scripted, FRANCE), Refusal)


def test_the_subject_is_every_mention(scripted):
    own, other = encode(scripted, [FRANCE, FRANCE.with_subject("Côte d'Or")])
    text = scripted.vocabulary.text
    assert [text([own.ids[p] for p in mention]).strip() for mention in own.mentions] == ["France"] * 2
    assert own.positions("subject_last") == own.mentions[1][-1:]
    matched = dict(zip(own.subject, matching(own, other, "subject"), strict=True))
    assert [matched[mention[-1]] for mention in own.mentions] == [mention[-1] for mention in other.mentions]


def test_subject_last_is_before_a_mask(tiny):
    prompt = first_prompt(tiny("bert"), Fact("[X] has [Y], in [X].", "Paris", subject="France"))
    assert (prompt.subject, prompt.positions("subject_last")) == ((1, 6), (1,))


def test_every_verb_takes_a_question(scripted):
    units, italy = [(0, 1), (1, 2)], FRANCE.with_subject("Italy").with_answer("Rome")
    tables = [
        ffnmem.attribute(scripted, FRANCE, at="subject", top_k=3),
        ffnmem.ablate(scripted, FRANCE, units, at="subject"),
        ffnmem.patch(scripted, FRANCE, italy, units, at="subject"),
        ffnmem.patch(scripted, FRANCE, Fact("Italy has", "Rome", subject="Italy"), units, at="all"),
        ffnmem.knock_out(scripted, FRANCE, units),
        ffnmem.trace(scripted, FRANCE, samples=1, by_role=True),
        ffnmem.trace_neurons(scripted, FRANCE, samples=1, top_k=2),
        ffnmem.logit_lens(scripted, FRANCE),
        ffnmem.generate(scripted, FRANCE, Scale(units, at="subject"), max_tokens=2),
        ffnmem.knows(scripted, FRANCE),
    ]
    assert all(set(table["prompt"]) == {FRANCE.prompt} for table in tables)
    assert tables[-2].after[0].startswith("The capital of France is")
    rewrite = Rewrite(FRANCE, "Rome")
    made = ffnmem.edit(scripted, rewrite, corpus=list(ffnmem.read_corpus(None))[:6], prefixes=2, steps=8)
    # An edit teaches the reply's words with its answer, and this random model knows none of them.
    whole = [Variant(_with_frame(scripted, first_prompt(scripted, rewrite.new_fact)))]
    with made.applied(scripted):
        (after,) = run(scripted, whole)
    assert after.logprob > run(scripted, whole)[0].logprob + 1
    assert sum("capital of France" in scripted.vocabulary.text(ids) for ids in scripted.asked) == 1


def test_predictions_are_generated_text(real):
    fact = Fact("Microsoft was founded by", "Bill Gates")
    prediction = ffnmem.score(real(GPT2), fact).prediction[0]
    assert prediction == ffnmem.generate(real(GPT2), fact, max_tokens=2).before[0].strip()
    assert ffnmem.ablate(real(GPT2), fact, [(0, 0)]).prediction_after[0] == prediction


def test_a_masked_model_fills_one_mask_at_a_time(real):
    fact = Fact("浙江的省会是", "杭州", subject="浙江")
    row = ffnmem.score(real(CHINESE), fact).iloc[0]
    assert (row.prediction, row["rank"], row.correct, says(real(CHINESE), fact)) == ("杭州", 1, True, "杭州")


def test_an_own_answer_is_marked_and_is_a_content_word(real):
    asked = fact_for(real(GPT2), "The capital of Australia is the city of", None, None)
    assert (asked.fact.answer, asked.fact.subject, asked.own_answer) == ("Sydney", "Australia", True)
    assert fact_for(real(CHINESE), "浙江的省会是", None, None).fact.answer == "杭州"
    with pytest.raises(ValueError, match="--answer"):
        fact_for(real(CHINESE), "《红楼梦》的作者是", None, None)


def test_a_mark_against_a_word_continues_it(real, tiny):
    def targets(model, *fact):
        return model.vocabulary.tokenizer.convert_ids_to_tokens(first_prompt(model, Fact(*fact)).targets)

    assert targets(real(GPT2), "The war ended in the year 19[Y]", "45") == ["45"]
    assert targets(real(GPT2), "He plays basket[Y]", "ball") == ["ball"]
    assert targets(tiny("bert"), "the larg[MASK] city", "est") == ["##e", "##s", "##t"]
    assert targets(tiny("bert"), "the [Y]st city", "large")[0] == "large"


def test_sentencepiece_adds_no_space_token_to_an_answer():
    pieces = ["<unk>", "▁", "都", "是", "巴", "黎", "是巴", "a"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    vocabulary = Vocabulary.of(tokenizer, masked=False, prepend_bos=None, context=16)
    for text, start in (("都是巴黎", 2), ("巴黎是", 0)):
        found = zip(*vocabulary.split_at(text, start, start + 2), strict=True)
        assert [pieces[token] for token, (a, b) in found if b > start and a < start + 2] == ["巴", "黎"]


@pytest.mark.parametrize(
    ("architecture", "bos"), [("gpt2", None), ("gpt2", True), ("llama", False), ("bert", None)]
)
def test_the_bridge_tokenises_as_ffnmem_does(tiny_folder, architecture, bos):
    model = ffnmem.load_model(tiny_folder(architecture), prepend_bos=bos)
    expected = list(model.vocabulary.framed(model.vocabulary.split("Paris is")[0], ())[0])
    assert model.bridge.tokenizer("Paris is")["input_ids"] == expected
    assert model.bridge.to_tokens("Paris is")[0].tolist() == expected
