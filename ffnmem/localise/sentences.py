"""A verdict in words. Each sentence claims no more than its test shows."""

import math
from collections import Counter
from collections.abc import Sequence

import pandas as pd

from ffnmem.localise.rules import LIMITS, OWNERS, Estimate, Findings

QUESTIONS = {
    "known": "Does the model know it?",
    "in_ffn": "Do the FFNs at the subject carry it?",
    "beyond_name": "Is that more than the subject's name?",
    "few_neurons": "Do a few neurons carry it?",
    "own_neurons": "Are the neurons that erase it this fact's own?",
    "routed": "Do a few heads carry it to the answer?",
}
_CONTROLS = {
    "same_subject": "the most harmed other fact about the subject",
    "same_relation": "the same question about other subjects",
    "same_answer": "other prompts with the same answer",
    "unrelated": "unrelated facts",
}
_SHOWN_PEERS = 3
_TOO_FEW = "there were too few wordings or subjects to search with"


def overall(own: Findings) -> str:
    """The answer to the whole question: "yes", "partly", "no" or "unclear"."""
    known, in_ffn, beyond_name = (own.answers[question][0] for question in ("known", "in_ffn", "beyond_name"))
    if known != "yes":
        return known
    return in_ffn if in_ffn != "yes" else "yes" if beyond_name == "yes" else "partly"


def about_one(own: Findings, row: pd.Series, peers: pd.DataFrame) -> list[str]:
    """The verdict, and then a line for each question that could be put."""
    details = {"known": _known(own)}
    if own.answers["known"][0] != "no" and not own.faint:
        if not math.isnan(own.share("answer", "ffn").value):
            details |= {"in_ffn": _in_ffn(own), "beyond_name": _beyond_name(own), "few_neurons": _few(own)}
        details["own_neurons"] = _erasure(own, row)
        if not math.isnan(own.stopped().value):
            details["routed"] = _routed(own)
    lines = [
        f"{QUESTIONS[name]} {own.answers[name][0].capitalize()}: {text}." for name, text in details.items()
    ]
    return [_headline(own, row["label"]), *lines, *about_peers(peers if own.known["likely"] else peers[:0])]


def about_peers(peers: pd.DataFrame) -> list[str]:
    """A line that names the other subjects, if there are any."""
    shown = ", ".join(f"{peer.subject} → {peer.answer}" for peer in peers.head(_SHOWN_PEERS).itertuples())
    more = f" and {len(peers) - _SHOWN_PEERS} more" if len(peers) > _SHOWN_PEERS else ""
    own = peers["origin"] == "model"
    origin = f" ({'the' if own.all() else 'some are the'} model's own answers, which may be false)" * bool(
        own.any()
    )
    return [f"Other subjects used: {shown}{more}{origin}."] if shown else []


def carries_enough(tests: pd.DataFrame) -> bool:
    carried = tests.query("stage == 'subject_neurons' and test == 'sufficiency' and choice == 'found'")
    return bool(carried["value"].iloc[-1] >= LIMITS.least_carried)


def about_circuit(tests: pd.DataFrame, heads: pd.DataFrame) -> list[str]:
    """A line for each stage of a circuit, from its tables. All figures are from held-out prompts."""
    full = tests.sort_values("k", kind="stable").groupby(["stage", "test", "choice"])[["k", "value"]].last()

    def measured(stage: str, test: str) -> tuple[str, str, str]:
        found, random = (full.loc[stage, test, choice] for choice in ("found", "random"))
        return f"{found['k']:,.0f}", _share(found["value"]), f"(random ones: {_share(random['value'])})"

    count, share, random = measured("subject_neurons", "sufficiency")
    lines = [f"{count} neurons at the subject carry {share} of the answer to other subjects {random}."]
    if not carries_enough(tests):
        return [*lines, "That is too little to follow any further."]
    names = ", ".join(f"{row.layer}.{row.head}" for row in heads.head(3).itertuples())
    count, share, random = measured("heads", "necessity")
    lines.append(f"Freezing {count} attention heads, led by {names}, stops {share} of that {random}.")
    count, share, random = measured("answer_neurons", "necessity")
    return [*lines, f"Freezing {count} neurons where the answer is predicted stops {share} of it {random}."]


def _headline(own: Findings, label: str) -> str:
    row, verdict, ffn = own.known, overall(own), own.share("answer", "ffn")
    subject, answer = row["subject"], row["answer"]
    if own.answers["known"][0] == "no":
        return f"No. The model does not know this fact, at least in this wording: {_known(own)}."
    if row["copyable"]:
        return (
            f"Unclear. The model can copy {answer} from the prompt, or build it from the subject's name, so "
            "saying it shows no stored fact."
        )
    if own.answers["known"][0] == "unclear":
        return f"Unclear. It isn't certain that the model knows this fact: {_known(own)}."
    if not subject:
        return (
            "Unclear. The tests swap the fact's subject for others, and no subject was given. Name the "
            "words that the fact is about as its subject."
        )
    if math.isnan(ffn.value):
        return (
            f"Unclear. The tests swap {subject} for other subjects of its kind, and too few were found for "
            "which the model gives other answers. Give some as controls."
        )
    carry = f"The FFNs at {subject} carry {_share(ffn.value)} of what makes the model say {answer}"
    if verdict in ("no", "unclear"):
        bound = "lies below" if verdict == "no" else "includes"
        return (
            f"{verdict.capitalize()}. {carry}, when their outputs are swapped with other subjects'. The 95% "
            f"interval ({ffn.low:z.0%} to {ffn.high:z.0%}) {bound} the half that a stored fact needs."
        )
    whose = {
        "fact-specific": " The neurons that erase it are this fact's own.",
        "subject": f" The neurons that erase it also serve other facts about {subject}.",
        "relation": " The neurons that erase it also serve this question about other subjects.",
        "answer": f" The neurons that erase it also serve other prompts whose answer is {answer}.",
        "not localised": " The search found no small set of neurons that erases it and little else.",
        "undecided": " The neurons that erase it serve other facts too."
        * (own.answers["own_neurons"][0] == "no"),
    }[label]
    if verdict == "yes":
        return (
            f"Yes. {carry}. Transplanting {own.sparing('answer')['k'].iloc[0]:,} of their neurons moves "
            f"{_share(own.moved.value)} of that answer to other subjects without moving the name, so the "
            f"FFN weights store this answer.{whose}"
        )
    reason = (
        "the test that tells the two apart could not be run"
        if math.isnan(own.name_kept.value)
        else "no transplant of their neurons clearly moved the answer without the name"
    )
    return (
        f"Partly shown. {carry}. But they may hold only the subject's name, and not the fact: "
        f"{reason}.{whose}"
    )


def _known(own: Findings) -> str:
    row, (known, gain) = own.known, own.answers["known"]
    given = f"{row['answer']} has probability {row['prob']:.2g} and rank {row['rank']:,}"
    if not row["likely"]:
        rival = row.get("beaten_by")
        if row.get("may_be_right"):
            return f"{given}, and the model prefers an answer that starts “{rival}”, which may be right too"
        return f"{given}, and the model prefers “{rival}”" if rival else f"{given}, which is too unlikely"
    if own.faint and known != "no":
        return f"{given}, which is too faint to test"
    copied = ", but it can be copied from the prompt" * bool(row["copyable"])
    if math.isnan(gain.low):
        return given + ", and there were no other subjects to compare with" + copied
    rise = f"{gain.value:+z.1f} nats{_between(gain, '{:+z.1f}')}"
    if row["known"]:
        return (
            f"{given}, and naming this subject and not another changes its log-probability by {rise}{copied}"
        )
    return f"{given}, but it is not clearly likelier for this subject than for others: {rise}"


def _in_ffn(own: Findings) -> str:
    ffn, later, attention = (own.share("answer", part) for part in ("ffn", "later_ffn", "attention"))
    return (
        f"swapping their outputs with another subject's moves {_percent(ffn)} of the answer. Without the "
        f"first layer they move {_share(later.value)} of it, and attention moves "
        f"{_share(attention.value)} of it"
    )


def _beyond_name(own: Findings) -> str:
    name = own.share("name", "ffn").value
    if own.transplants.empty:
        return _TOO_FEW
    if math.isnan(own.name_kept.value) or math.isnan(name):
        return "the model can't repeat these subjects' names, so name and fact can't be told apart"
    count = own.sparing("answer")["k"].iloc[0]
    return (
        f"the FFNs also carry {_share(name)} of the name. {count:,} neurons chosen to spare the name "
        f"move {_percent(own.moved)} of the answer to another subject, whose own name keeps "
        f"{_percent(own.name_kept)} of its probability"
    )


def _few(own: Findings) -> str:
    if own.transplants.empty:
        return _TOO_FEW
    half, most = own.needed("transplant", 0.5), own.needed("transplant", 0.8)
    if math.isinf(half.value):
        return f"the search found no {own.transplants['k'].max():,} neurons that carry half of it"
    more = "no set that was found carries 80%" if math.isinf(most.value) else f"{most.value:,.0f} carry 80%"
    bounds = _between(half, "{:,.0f}").replace("to inf", "or more")
    return (
        f"{half.value:,.0f} neurons{bounds} carry half of it to other subjects, and {more}. Up to "
        f"{own.few:,} count as few"
    )


def _erasure(own: Findings, row: pd.Series) -> str:
    unseen = "after new lead-ins" if "paraphrase" in row["missing"] else "in held-out wordings"
    harms = {text: own.harm(kind) for kind, text in _CONTROLS.items()}
    losses = ", ".join(f"{harm.value:.0%} for {text}" for text, harm in harms.items() if harm.value >= 0)
    missing = [OWNERS[kind] for kind in OWNERS if math.isnan(own.harm(kind).value)]
    chance = f", which random neurons sometimes match (p = {own.p_value:.2f})" * bool(
        own.p_value > LIMITS.significant
    )
    return (
        f"zeroing about {row['neurons']:,} neurons removes {_percent(own.erased)} of the answer's "
        f"probability {unseen}{chance}"
        + f". The loss is {losses}" * bool(losses)
        + f". No other fact with the same {' or '.join(missing)} could be tested" * bool(missing)
    )


def _routed(own: Findings) -> str:
    count = own.transplants.loc[own.transplants["choice"] == "heads", "k"].iloc[0]
    return (
        f"freezing {count} heads stops {_percent(own.stopped())} of a transplanted answer, and as many "
        f"random heads stop {_share(own.stopped('random_heads').value)} of it"
    )


def _share(value: float) -> str:
    """A transplant can overshoot. By how much says little, since it is divided by a small probability."""
    return "all" if value >= 1.005 else f"{max(value, 0):.0%}"


def _percent(estimate: Estimate) -> str:
    """A share, with as much of its 95% interval as lies between 0% and 100%."""
    value, low, high = map(_share, estimate)
    if math.isnan(estimate.low) or low == high:
        return value
    return f"{value} (at least {low})" if high == "all" else f"{value} ({low} to {high})"


def _between(estimate: Estimate, form: str) -> str:
    return (
        "" if math.isnan(estimate.low) else f" ({form.format(estimate.low)} to {form.format(estimate.high)})"
    )


def about_many(findings: Sequence[Findings], answers: pd.DataFrame, labels: pd.DataFrame) -> list[str]:
    counts = Counter(map(overall, findings))
    lines = [
        f"Are these {len(findings):,} facts stored in the FFN weights? Yes for {counts['yes']:,}, "
        f"partly shown for {counts['partly']:,}, no for {counts['no']:,}, and unclear for "
        f"{counts['unclear']:,}. Yes means that the FFNs at the subject carry over half of the answer, and "
        "that their neurons move it to other "
        "subjects without moving the name. Partly means that only the first was shown."
    ]
    medians = {
        "in_ffn": "In the median fact they carry {} of it.",
        "beyond_name": "In the median fact, neurons that spare the name move {} of the answer.",
        "routed": "In the median fact, freezing them stops {} of it.",
        "few_neurons": "The median fact needs {} neurons to carry half of it.",
    }
    for question, rows in answers.groupby("question", sort=False):
        tally, median = rows["answer"].value_counts(), rows["value"].median()
        counted = ", ".join(f"{name} {tally.get(name, 0):,}" for name in ("yes", "no", "unclear"))
        lines.append(f"{QUESTIONS[str(question)]} {counted.capitalize()}.")
        if question in medians and math.isfinite(median):
            value = f"{median:,.0f}" if question == "few_neurons" else _share(median)
            lines[-1] += f" {medians[question].format(value)}"
    tally = ", ".join(f"{label} {count:,}" for label, count in labels["label"].value_counts().items())
    return [*lines, f"Labels of the erasing neurons: {tally}."]
