"""One fact in two languages: 法国的首都是 on bert-base-chinese, "The capital of France is" on gpt2-medium."""

from dataclasses import replace

from _common import Study, launch

import ffnmem
from ffnmem import Section

MODELS = {"zh": "google-bert/bert-base-chinese", "en": "openai-community/gpt2-medium"}
LANGUAGES = {"zh": "Chinese", "en": "English"}
METHOD = (
    "Each language is one run of the probe. The probe copies activations from the tokens of France "
    "into the same prompt about another country, and measures how much of the answer Paris goes with them. "
    "This is called a transplant. Neurons and heads are chosen on two thirds of the wordings and countries, "
    "and measured on the rest. docs/verdict.md gives every test and threshold."
)
LIMITS = (
    "This is one fact in two small models, with one seed. The wordings and the control facts are "
    "model-written. A transplant shows that a set of neurons is enough to bring the answer, and the model "
    "may have other routes too."
)


def main(study: Study) -> None:
    facts = {fact.id: fact for fact in ffnmem.load_facts("bundled")}
    findings, evidence, tables, opening = [], [], [], []
    for language, name in MODELS.items():
        result = ffnmem.probe(study.model(name), facts[f"capital/France/{language}"])
        findings.append(f"In {LANGUAGES[language]}, on {name.partition('/')[2]}: {result.findings[0]}")
        *sections, saved = result.add_to(study.run, prefix=f"{language}_")
        tables += saved.show
        for section, part in zip(sections, result.parts, strict=True):
            titled = replace(
                section, title=f"{LANGUAGES[language]}: {section.title[0].lower()}{section.title[1:]}"
            )
            if "cards" in part.tables:  # The README can't show the cards, so it lists their labels.
                titled = replace(titled, text=[*section.text, *part.printed])
            (opening if "zh_circuit" in section.show else evidence).append(titled)
    study.run.report(
        "Is the capital of France stored in a model's FFN weights?",
        findings,
        [
            *opening,
            *evidence,
            Section("Method", METHOD),
            Section("Limits", LIMITS),
            Section("Tables", (), tables),
        ],
    )


if __name__ == "__main__":
    launch(main)
