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
_SHOWN_PEERS = 4


def overall(own: Findings) -> str:
    """The answer to the whole question: "yes", "partly", "no" or "unclear"."""
    known, in_ffn, beyond_name = (own.answers[question][0] for question in ("known", "in_ffn", "beyond_name"))
    if known != "yes":
        return known
    return in_ffn if in_ffn != "yes" else "yes" if beyond_name == "yes" else "partly"


def about_one(own: Findings, row: pd.Series, peers: pd.DataFrame) -> list[str]:
    """The verdict, and then a line for each question that could be put."""
    details = {"known": _known(own)}
    if not math.isnan(own.share("answer", "ffn").value):
        details |= {"in_ffn": _in_ffn(own), "beyond_name": _beyond_name(own), "few_neurons": _few(own)}
    if own.answers["known"][0] != "no":
        details["own_neurons"] = _erasure(own, row)
    if not math.isnan(own.stopped().value):
        count = own.transplants.loc[own.transplants["choice"] == "heads", "k"].iloc[0]
        details["routed"] = (
            f"holding {count} heads stops {_percent(own.stopped())} of a transplanted answer, and as "
            f"many random ones {own.stopped('random_heads').value:z.0%}"
        )
    lines = [
        f"{QUESTIONS[name]} {own.answers[name][0].capitalize()}: {text}." for name, text in details.items()
    ]
    if len(peers):
        shown = ", ".join(f"{peer.subject} → {peer.answer}" for peer in peers.head(_SHOWN_PEERS).itertuples())
        more = f" and {len(peers) - _SHOWN_PEERS} more" if len(peers) > _SHOWN_PEERS else ""
        origin = " The model gave these answers itself, so they may be false." * (
            "model" in set(peers["origin"])
        )
        lines.append(f"Other subjects used: {shown}{more}.{origin}")
    return [_headline(own, row["label"]), *lines]


def _headline(own: Findings, label: str) -> str:
    row, verdict, ffn = own.known, overall(own), own.share("answer", "ffn")
    subject, answer = row["subject"], row["answer"]
    if own.answers["known"][0] == "no":
        return (
            f"No. The model does not know this fact, at least in this wording: {_known(own)}. The "
            "test of knowledge decided."
        )
    if row["copyable"]:
        return f"Unclear. The model can copy {answer} from the prompt, so saying it shows no stored fact."
    if own.answers["known"][0] == "unclear":
        return (
            f"Unclear. It isn't certain that the model knows this fact: {_known(own)}. The test of "
            "knowledge decided."
        )
    if not subject:
        return (
            "Unclear. The tests swap the fact's subject for others, and this fact names none. Give its "
            "subject."
        )
    if math.isnan(ffn.value):
        return (
            f"Unclear. The tests swap {subject} for other subjects of its kind, and none were found that "
            "the model answers differently. Give some as controls."
        )
    carry = f"The FFNs at {subject} carry {ffn.value:z.0%} of what makes the model say {answer}"
    if verdict in ("no", "unclear"):
        bound = "below half" if verdict == "no" else "on either side of half"
        return (
            f"{verdict.capitalize()}. {carry}, with an interval ({ffn.low:z.0%} to {ffn.high:z.0%}) that "
            f"lies {bound}. Swapping the FFNs' outputs decided."
        )
    whose = {
        "fact-specific": "The neurons that erase it are this fact's own.",
        "subject": f"The neurons that erase it are {subject}'s, not this one fact's.",
        "relation": "The neurons that erase it are the relation's, not this one fact's.",
        "answer": f"The neurons that erase it are those of the answer {answer}, not this one fact's.",
        "not localised": "The search found no few neurons that erase it and little else.",
        "undecided": "Whose neurons erase it is undecided.",
    }[label]
    if label == "undecided" and own.answers["own_neurons"][0] == "no":
        whose = "The neurons that erase it serve other facts too."
    if verdict == "yes":
        count = own.sparing("answer")["k"].iloc[0]
        return (
            f"Yes. {carry}, and {count:,} of their neurons move that answer to other subjects without "
            f"moving the name. {whose} The name-sparing transplant decided."
        )
    unable = math.isnan(own.name_kept.value)
    reason = (
        "this model can't repeat a name, which the test needs"
        if unable
        else "the search did not clearly move the answer without the name"
    )
    return (
        f"Partly shown. {carry}, but that may be only which word the subject is: {reason}. {whose} The "
        "name-sparing transplant left it open."
    )


def _known(own: Findings) -> str:
    row, gain = own.known, own.answers["known"][1]
    given = f"{row['answer']} has probability {row['prob']:.2g} and rank {row['rank']}"
    if not row["likely"] or math.isnan(gain.value):
        return given + ", and stands in the prompt" * bool(row["copyable"])
    return (
        f"{given}, and its log-probability is {gain.value:+z.1f} nats against other subjects"
        + _between(gain, "{:+z.1f}")
        + ", but it stands in the prompt" * bool(row["copyable"])
    )


def _in_ffn(own: Findings) -> str:
    ffn, later, attention = (own.share("answer", part) for part in ("ffn", "later_ffn", "attention"))
    return (
        f"they carry {_percent(ffn)}, those above the first {later.value:z.0%}, and attention "
        f"{attention.value:z.0%}"
    )


def _beyond_name(own: Findings) -> str:
    name = own.share("name", "ffn").value
    if math.isnan(own.name_kept.value) or math.isnan(name):
        return "the model can't repeat these subjects' names, so the two can't be told apart"
    count = own.sparing("answer")["k"].iloc[0]
    return (
        f"the FFNs carry {name:z.0%} of the name; {count:,} neurons chosen to spare it move "
        f"{_percent(own.moved)} of the answer, and the name keeps {_percent(own.name_kept)}"
    )


def _few(own: Findings) -> str:
    if own.transplants.empty:
        return "there were too few wordings or subjects to search with"
    half, most = own.needed("transplant", 0.5), own.needed("transplant", 0.8)
    if math.isinf(half.value):
        return f"the search found no {own.transplants['k'].max():,} neurons that carry half of it"
    more = "none that were found carry 80%" if math.isinf(most.value) else f"{most.value:,.0f} carry 80%"
    bounds = _between(half, "{:,.0f}").replace("to inf", "or more")
    return (
        f"{half.value:,.0f} neurons{bounds} carry half of it to other subjects, and {more}; few means "
        f"{own.few:,}"
    )


def _erasure(own: Findings, row: pd.Series) -> str:
    unseen = "it in new contexts" if "paraphrase" in row["missing"] else "it in unseen wordings"
    harms = {text: own.harm(kind) for kind, text in _CONTROLS.items()}
    losses = ", ".join(f"{harm.value:.0%} of {text}" for text, harm in harms.items() if harm.value >= 0)
    missing = [kind for kind in OWNERS if math.isnan(own.harm(kind).value)]
    lacking = (
        f"; no control shares its {' or its '.join(OWNERS[kind] for kind in missing)}" if missing else ""
    )
    chance = f", which random neurons sometimes match (p = {own.p_value:.2f})" * bool(
        own.p_value > LIMITS.significant
    )
    return (
        f"zeroing about {row['neurons']:,} removes {_percent(own.erased)} of {unseen}{chance}; it removes "
        f"{losses or 'nothing else that was tested'}{lacking}"
    )


def _percent(estimate: Estimate) -> str:
    return f"{estimate.value:z.0%}{_between(estimate, '{:z.0%}')}"


def _between(estimate: Estimate, form: str) -> str:
    return (
        "" if math.isnan(estimate.low) else f" ({form.format(estimate.low)} to {form.format(estimate.high)})"
    )


def about_many(findings: Sequence[Findings], answers: pd.DataFrame, labels: pd.DataFrame) -> list[str]:
    counts = Counter(map(overall, findings))
    lines = [
        f"Are these {len(findings):,} facts stored in the FFN weights? Yes for {counts['yes']:,}, "
        "partly shown "
        f"for {counts['partly']:,}, no for {counts['no']:,}, and unclear for {counts['unclear']:,}. "
        "Yes means "
        "that the FFNs at the subject carry over half of the answer, and that their neurons move it to other "
        "subjects without moving the name. Partly means that only the first was shown."
    ]
    medians = {
        "in_ffn": "The FFNs' median share is {:z.0%}.",
        "beyond_name": "Neurons that spare the name move a median of {:z.0%} of the answer.",
        "routed": "Holding them stops a median of {:z.0%}.",
        "few_neurons": "The median fact needs {:,.0f} neurons to carry half of it.",
    }
    for question, rows in answers.groupby("question", sort=False):
        tally, median = rows["answer"].value_counts(), rows["value"].median()
        line = (
            f"{QUESTIONS[str(question)]} "
            + ", ".join(f"{name} {tally.get(name, 0):,}" for name in ("yes", "no", "unclear")).capitalize()
            + "."
        )
        lines.append(
            line
            + (
                f" {medians[question].format(median)}"
                if question in medians and math.isfinite(median)
                else ""
            )
        )
    tally = ", ".join(f"{label} {count:,}" for label, count in labels["label"].value_counts().items())
    return [*lines, f"Labels of the erasing neurons: {tally}."]
