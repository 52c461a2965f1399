"""What the parts of the study share: rewrites, ordinary text, and the table of several evaluations."""

from dataclasses import replace
from typing import Any

import pandas as pd
from _common import Study

import ffnmem
from ffnmem import Evaluation, Fact, Rewrite

GPT2, MEDIUM = "openai-community/gpt2", "openai-community/gpt2-medium"
CORPUS_TOKENS = 50_000


def counterfact(study: Study) -> list[Rewrite]:
    if study.quick:
        facts = study.facts(language="en", relations="capital", limit=4)
        return [
            Rewrite(replace(f, paraphrases=f.paraphrases[:1]), "Oslo Rome", neighbors=["The Louvre is in"])
            for f in facts
        ]
    return ffnmem.load_rewrites(study.data("counterfact/counterfact_500.json"))


def wikitext(study: Study) -> tuple[dict[str, Any], list[str]]:
    """`edit`'s options for a corpus of paragraphs' openings, which name many things, and held-out text."""
    text = study.corpus("wikitext2/wiki.test.raw")
    corpus = [paragraph[:200] for paragraph in text[:-300] if len(paragraph) > 200] or text
    held_out = [paragraph[:200] for paragraph in text[-300:] if len(paragraph) > 400][::4][:20] or text[-1:]
    return {"corpus": corpus, "corpus_tokens": CORPUS_TOKENS, **settings(study)}, held_out


def settings(study: Study) -> dict[str, Any]:
    """The full study uses `edit`'s defaults."""
    return study.pick({}, quick={"steps": 2, "prefixes": 1, "lookalikes": 2})


def one_wording(fact: Fact) -> Fact:
    return replace(fact, paraphrases=(), id=str(fact.id))


def stacked(results: dict[Any, Evaluation], by: str) -> pd.DataFrame:
    summaries = {label: result.summary for label, result in results.items()}
    return pd.concat(summaries, names=[by]).reset_index(by).reset_index(drop=True)
