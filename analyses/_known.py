"""Facts that a model knows, for the studies of where they are stored."""

from dataclasses import replace

from _common import Study

import ffnmem
from ffnmem import Fact, Model
from ffnmem.splitting import seed_for

# Each model's source, and the language of its facts.
MODELS = {
    "bert-base-chinese": ("google-bert/bert-base-chinese", "zh"),
    "bert-base-cased": ("google-bert/bert-base-cased", "en"),
    "gpt2-medium": ("openai-community/gpt2-medium", "en"),
    "SmolLM2-360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", "en"),
}
# The searches' constants were tuned on bundled facts about these subjects, so no study reports them.
TUNING = ("Germany", "Greece", "Italy", "Spain", "Russia", "Japan", "Thailand", "Munich")
# RAVEL's attributes of a city, and the bundled relation whose wordings ask for each.
ATTRIBUTES = {"Country": "city_country", "Language": "city_language", "Continent": "city_continent"}


def ravel_cities(study: Study, bundled: list[Fact], count: int) -> list[Fact]:
    """Three facts about each of some cities. RAVEL's own prompts are long, so the bundled ones ask them."""
    if study.quick:
        return []
    like = {fact.relation: fact for fact in bundled}
    facts = [f for f in study.facts("ravel", relations=list(ATTRIBUTES)) if f.id.startswith("city/")]
    names = {f.subject for f in facts if f.subject.isalpha()} - {f.subject for f in bundled}
    chosen = set(sorted(names, key=lambda name: seed_for(0, "city", name))[:count])
    return [
        replace(
            like[ATTRIBUTES[f.relation]].with_subject(f.subject), answer=f.answer, aliases=f.aliases, id=f.id
        )
        for f in facts
        if f.subject in chosen
    ]


def known(
    study: Study, name: str, model: Model, facts: list[Fact], controls: list[Fact], count: int
) -> list[Fact]:
    """Up to `count` known facts that can't be copied, spread over relations, and none that was tuned on."""
    asked = ffnmem.sample([f for f in facts if f.id.split("/")[1] not in TUNING], 5 * count, seed=0)
    table = study.run.table(name, ffnmem.knows, model, asked, controls=controls)
    ids = set(table.loc[(table["known"] | study.quick) & ~table["copyable"], "fact"])
    return sorted(ffnmem.sample([f for f in asked if f.id in ids], count, seed=0), key=lambda f: f.relation)
