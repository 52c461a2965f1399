"""Are facts stored in the FFN weights? The verdict's questions, on four models."""

from _common import Study, launch
from _known import known, ravel_cities

import ffnmem
from ffnmem import Verdict

MODELS = {
    "bert-base-chinese": ("google-bert/bert-base-chinese", "zh"),
    "bert-base-cased": ("google-bert/bert-base-cased", "en"),
    "gpt2-medium": ("openai-community/gpt2-medium", "en"),
    "SmolLM2-360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", "en"),
}
FACTS, FROM_RAVEL, CITIES = 60, 15, 40


def verdict_on(study: Study, name: str) -> Verdict:
    source, language = MODELS[name]
    model, count = study.model(source), study.pick(FACTS, quick=2)
    bundled = study.facts("bundled", language=language)
    cities = ravel_cities(study, bundled, CITIES) if language == "en" else []
    controls = [*bundled, *cities]
    facts = known(study, f"{name}_cities", model, cities, controls, FROM_RAVEL) if cities else []
    facts += known(study, f"{name}_known", model, bundled, controls, count - len(facts))
    facts.sort(key=lambda fact: fact.relation)
    return study.run.table(name, ffnmem.verify, model, facts, controls=controls, samples=19, baselines=False)


def main(study: Study) -> None:
    for name in MODELS:
        verdict_on(study, name)


if __name__ == "__main__":
    launch(main)
