"""The textbook account of the FFN, put to the test one claim at a time."""

from _anatomy import linearity, senses, sparsity, structure
from _anatomy.claim import CHINESE, ENGLISH
from _common import Study, launch

from ffnmem import Section

MODELS = (
    CHINESE,
    ENGLISH,
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
CLAIMS = (
    structure.three_steps,
    structure.positions_alone,
    structure.parameters,
    sparsity.few_fire,
    linearity.without_nonlinearity,
    senses.tells_senses,
)


def main(study: Study) -> None:
    models = {name: study.model(name) for name in MODELS}
    claims = dict(enumerate((test(study, models) for test in CLAIMS), start=1))
    credit = "Ordinary text is from WikiText-2 (Merity et al. 2016) and CMRC 2018 (Cui et al. 2019)."
    rule = "A claim holds if it passes all of its tests, fails if it passes none, and otherwise partly holds."
    study.run.report(
        "The anatomy of an FFN",
        [claim.summary(number) for number, claim in claims.items()],
        [
            *(claim.section(number) for number, claim in claims.items()),
            Section("Method and data", [rule, credit]),
        ],
    )


if __name__ == "__main__":
    launch(main)
