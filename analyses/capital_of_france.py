"""One fact in two languages: 法国的首都是 on bert-base-chinese, "The capital of France is" on gpt2-medium."""

from dataclasses import replace
from math import nan

from _common import Study, launch
from _wording import listed

import ffnmem
from ffnmem import Section, Verdict

MODELS = {"zh": "google-bert/bert-base-chinese", "en": "openai-community/gpt2-medium"}
LANGUAGES = {"zh": "Chinese", "en": "English"}
QUESTION = (
    "When a model says that the capital of France is Paris, does that come from its FFN weights? We asked "
    "bert-base-chinese in Chinese (法国的首都是) and gpt2-medium in English. We then copied their FFNs' "
    "activations at the word for France into the same prompt about other countries, which is called a "
    "transplant."
)
METHOD = (
    "Each language is one run of the probe. The probe copies activations from the tokens of France "
    "into the same prompt about another country, and measures how much of the answer Paris goes with them. "
    "Neurons and heads are chosen on two thirds of the wordings and countries, "
    "and measured on the rest. docs/verdict.md gives every test and threshold."
)
LIMITS = (
    "This is one fact in two small models, with one seed. The wordings and the control facts are "
    "model-written. A transplant shows that a set of neurons is enough to bring the answer, and the model "
    "may have other routes too."
)


def answer(verdicts: dict[str, Verdict]) -> str:
    def shares(part: str) -> str:
        rows = {name: v.shares.set_index(["readout", "part"]) for name, v in verdicts.items()}
        return listed(f"{own['share'].get(('answer', part), nan):.0%} in {n}" for n, own in rows.items())

    stored = {verdict.stored["stored"].item() for verdict in verdicts.values()}
    own = [name for name, verdict in verdicts.items() if verdict.labels["label"].item() == "fact-specific"]
    erasing = f"In {listed(own)} we found" if own else "In neither model did we find"
    return (
        f"{'Yes, in both' if stored == {'yes'} else 'Not clearly in both'}. The share of the answer that "
        f"goes with the FFNs' outputs is {shares('ffn')}. Without the first layer, which may only encode the "
        f"word, it is {shares('later_ffn')}. {erasing} neurons that erase this fact and spare related ones."
    )


def main(study: Study) -> None:
    facts = {fact.id: fact for fact in ffnmem.load_facts("bundled")}
    verdicts, evidence, tables, opening = {}, [], [], []
    for language, name in MODELS.items():
        result = ffnmem.probe(study.model(name), facts[f"capital/France/{language}"])
        verdicts[name.partition("/")[2]] = result.verdict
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
        [QUESTION, answer(verdicts)],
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
