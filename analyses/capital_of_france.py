"""One fact in two languages: 法国的首都是 on bert-base-chinese, "The capital of France is" on gpt2-medium."""

from dataclasses import replace

from _common import Study, launch

import ffnmem

MODELS = {"zh": "google-bert/bert-base-chinese", "en": "openai-community/gpt2-medium"}


def main(study: Study) -> None:
    facts = {fact.id: fact for fact in ffnmem.load_facts("bundled")}
    findings, sections = [], []
    for language, name in MODELS.items():
        result = ffnmem.probe(study.model(name), facts[f"capital/France/{language}"])
        findings += result.findings
        for section in result.add_to(study.run, prefix=f"{language}_"):
            sections.append(replace(section, title=f"{result.fact.prompt}: {section.title.lower()}"))
    study.run.report("The capital of France, in Chinese and in English", findings, sections)


if __name__ == "__main__":
    launch(main)
