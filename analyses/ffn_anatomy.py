"""The textbook account of the FFN, put to the test one claim at a time."""

from collections.abc import Sequence
from textwrap import fill

from _anatomy import linearity, senses, sparsity, structure
from _anatomy.claim import CHINESE, ENGLISH, Claim
from _common import Study, launch
from _wording import listed
from matplotlib.axes import Axes

from ffnmem import Section
from ffnmem.plot import BLUE, ORANGE, axes, themed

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


DATA = (
    "A claim holds if it passes all of its tests, fails if it passes none, and otherwise partly holds. "
    "Ordinary text is from WikiText-2 (Merity et al. 2016) and CMRC 2018 (Cui et al. 2019)."
)
LIMITS = (
    "The models have at most 160 million parameters. The first two claims are shown on one sentence, and "
    "the last on one word in each language. The models that compare nonlinearities are tiny, and their "
    "neurons die mostly at learning rates that are too high to use."
)


@themed
def draw_claims(claims: Sequence[Claim]) -> Axes:
    ax, titles = axes(None, size=(6.4, 2.8)), [fill(claim.title, 45) for claim in claims]
    passed = [sum(claim.tests.values()) for claim in claims]
    failed = [len(claim.tests) - count for claim, count in zip(claims, passed, strict=True)]
    ax.barh(titles, passed, color=BLUE, label="Passed")
    ax.barh(titles, failed, left=passed, color=ORANGE, label="Failed")
    ax.invert_yaxis()
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="Tests", title="Each claim's tests")
    ax.figure.legend(loc="outside lower center", ncols=2)
    return ax


def answer(claims: Sequence[Claim]) -> str:
    verdicts = {claim.verdict for claim in claims}
    sentences = [{"holds": "Yes.", "fails": "No."}.get("".join(verdicts), "Partly.")]
    for verdict, lead in {"holds": "hold", "partly holds": "hold only in part", "fails": "fail"}.items():
        if titles := [f"“{claim.title}”" for claim in claims if claim.verdict == verdict]:
            sentences.append(f"These claims {lead}: {listed(titles)}.")
    return " ".join([*sentences, "Each section below starts with what passed and what didn't."])


def main(study: Study) -> None:
    models = {name: study.model(name) for name in MODELS}
    claims = [test(study, models) for test in CLAIMS]
    study.run.figure("claims", draw_claims(claims))
    findings = [
        "Textbooks say that an FFN expands each token's vector, lets a few neurons fire, and contracts it "
        f"again, and that this is where a model keeps what it knows. Is that right? We tested {len(claims)} "
        f"such claims on {len(models)} small pretrained models.",
        answer(claims),
    ]
    sections = [Section("The claims", (), "claims"), *(claim.section() for claim in claims)]
    sections += [Section("Method", DATA), Section("Limits", LIMITS)]
    study.run.report("Is the textbook account of an FFN right?", findings, sections)


if __name__ == "__main__":
    launch(main)
