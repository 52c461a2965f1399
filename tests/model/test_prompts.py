import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffnmem
from ffnmem import Fact
from ffnmem.model.alignment import align, matching
from ffnmem.model.prompts import encode, excerpts
from tests.tiny import ARCHITECTURES, CONTEXT

GPT2, CHINESE = "openai-community/gpt2", "google-bert/bert-base-chinese"
FRANCE = Fact("法国的首都是", "巴黎", subject="法国")
WORDS = st.text("abcé法国苹😀Ａ1", min_size=1, max_size=5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tokens_are_those_of_the_plain_tokenizer(tiny, oracle, architecture):
    prompt = encode(tiny(architecture), Fact("The capital of France is ", " Paris"))[0]
    expected = oracle(architecture).encode("The capital of France is", " Paris", ".")
    assert (prompt.ids, prompt.answer, prompt.targets) == tuple(map(tuple, expected))


def test_bos_comes_only_when_asked_and_only_once(tiny, tiny_folder):
    def count(model, text):
        return encode(model, Fact(text, "b"))[0].ids.count(0)

    assert (count(tiny("gpt2"), "a"), count(tiny("llama"), "a"), count(tiny("llama"), "<s>a")) == (0, 1, 1)
    assert count(ffnmem.load_model(tiny_folder("gpt2"), prepend_bos=True), "a") == 1
    assert count(ffnmem.load_model(tiny_folder("llama"), prepend_bos=False), "a") == 0


def test_byte_pieces_take_their_characters_label(real):
    prompt = encode(real(GPT2), FRANCE)[0]
    assert prompt.answer[0] == 10
    assert len(prompt.subject) > 2
    assert {prompt.tokens[position] for position in prompt.subject} == {"法", "国"}
    assert real(GPT2).vocabulary.text(prompt.targets) == "巴黎"
    assert real(GPT2).vocabulary.text(prompt.targets[:1]).startswith("\\xe5")


def test_a_token_never_straddles_the_answer(real):
    prompt = encode(real(GPT2), Fact("He said (", "(yes"))[0]
    assert real(GPT2).vocabulary.text(prompt.targets) == "(yes"


def test_the_headline_prompt(real):
    row = ffnmem.score(real(CHINESE), FRANCE).iloc[0]
    assert (row.prediction, row["rank"], row.correct) == ("巴黎", 1, True)
    assert row.prob == pytest.approx(0.574, abs=1e-3)
    assert encode(real(CHINESE), FRANCE)[0].tokens[-4:] == ("[MASK]", "[MASK]", "。", "[SEP]")


@given(st.sampled_from(["gpt2", "llama", "roberta"]), WORDS, WORDS, WORDS)
def test_targets_spell_the_answer_and_the_subject_is_covered(tiny, architecture, subject, middle, answer):
    model = tiny(architecture)
    prompt = encode(model, Fact(f"[X] {middle}", answer, subject=subject))[0]
    assert model.vocabulary.text(prompt.targets).strip() == answer
    assert model.vocabulary.text([prompt.ids[i] for i in prompt.subject]) == subject


@given(st.sampled_from(["gpt2", "roberta"]), st.lists(WORDS, min_size=6, max_size=6), st.booleans())
def test_alignment_pairs_roles(tiny, architecture, words, lead):
    facts = [
        Fact("so " * lead + f"[X] {words[0]}", words[1], subject=words[2]),
        Fact(f"[X] {words[3]}", words[4], subject=words[5]),
    ]
    target, source = encode(tiny(architecture), facts)
    matched = align(target, source)
    assert len(matched) == len(target)
    assert set(matched) <= set(range(len(source)))
    assert matched[target.answer[0]] == source.answer[0]
    assert matched[target.subject[-1]] == source.subject[-1] == matching(target, source, "subject")[-1]
    assert align(target, target) == list(range(len(target)))


def test_a_causal_model_skips_and_counts_wordings_that_give_the_answer_first(tiny, caplog):
    fact = Fact("[X] lies in", "Asia", subject="Iran", paraphrases=["[Y] holds [X]."])
    assert len(encode(tiny("bert"), fact)) == 2
    assert len(encode(tiny("gpt2"), fact)) == 1
    assert "Skipped 1 of 2" in caplog.text
    with pytest.raises(ValueError, match="answer comes before the subject"):
        encode(tiny("gpt2"), Fact("[Y] holds [X].", "Asia", subject="Iran"))


@pytest.mark.parametrize(
    ("architecture", "fact", "cause"),
    [
        ("bert", Fact("a", "😀"), r"'😀'.*\[UNK\]"),
        ("gpt2", Fact("a " * 200, "b"), f"{CONTEXT} tokens"),
        ("roberta", Fact("a " * 10**6, "b"), f"{CONTEXT} tokens"),
        ("gpt2", Fact("It lies in", "Asia", subject="Iran"), "'Iran' is not in the prompt"),
        ("gpt2", Fact("It lies in", "Asia"), "needs a subject"),
    ],
)
def test_bad_prompts_name_their_cause(tiny, architecture, fact, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.activations(tiny(architecture), fact, at="subject")


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "roberta"])
def test_excerpts_cover_a_long_text(tiny, architecture):
    model, text = tiny(architecture), "Rivers run, 河水流。" * 40
    parts = list(excerpts(model, [text]))
    assert max(map(len, parts)) == CONTEXT
    assert model.vocabulary.text([part.ids[i] for part in parts for i in part.body]) == text


def test_text_that_the_model_cant_read_is_named(real, caplog, tmp_path):
    model, fact = real(CHINESE), Fact("France的首都是", "巴黎", subject="France")
    encode(model, FRANCE)
    encode(real(GPT2), Fact("<|endoftext|>It is", "Paris"))
    assert not caplog.messages
    encode(model, [FRANCE, fact])
    assert "1 of 2 prompts" in caplog.text
    assert "[UNK]: 'France'" in caplog.text
    with pytest.raises(ValueError, match="The subject 'France' is not in"):
        ffnmem.study(model, fact, tmp_path)


def test_a_name_is_no_model_and_a_table_is_no_facts(tiny):
    with pytest.raises(ValueError, match="from load_model"):
        ffnmem.attribute("gpt2", FRANCE, top_k=None)
    with pytest.raises(ValueError, match="load_facts"):
        ffnmem.score(tiny("gpt2"), ffnmem.score(tiny("gpt2"), FRANCE))
