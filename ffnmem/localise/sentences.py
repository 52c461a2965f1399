"""A verdict in words."""

import pandas as pd

NAMES = {
    "paraphrase": "unseen wordings",
    "new_context": "the wording in new contexts",
    "same_relation": "facts with the same relation",
    "other_subject": "the wording with other subjects",
    "same_answer": "facts with the same answer",
    "bare_answer": "the answer in neutral sentences",
    "same_subject": "facts about the same subject",
    "unrelated": "unrelated facts",
    "text": "ordinary text",
}
_UNSEEN = ["paraphrase", "new_context"]
_MEANINGS = {
    "fact-specific": "these neurons hold this fact and spare its neighbours",
    "subject": "the fact needs these neurons, but they aren't shown to spare the subject's other facts",
    "relation": "the fact needs these neurons, and so do the relation's other facts",
    "answer": "the fact needs these neurons, and so do other facts with its answer",
    "not localised": "no neurons were found whose removal erases this fact and little else",
    "undecided": "the fact needs these neurons, but controls are missing. Give it a subject, or related "
    "facts",
    "unknown to the model": "there is no stored fact to find",
}


def about_one(row: pd.Series, summary: pd.DataFrame) -> list[str]:
    verdict = f"Verdict: {row['label']}. That is, {_MEANINGS[row['label']]}."
    zeroing = f"Zeroing the {row['neurons']} neurons that were located"
    return [verdict, *_evidence(summary, zeroing, f" (p = {row['p_value']:.2g})")]


def about_many(labels: pd.DataFrame, summary: pd.DataFrame) -> list[str]:
    counts = ", ".join(f"{count} {label}" for label, count in labels["label"].value_counts().items())
    lacking = labels["missing"].str.contains("same_subject").sum()
    caveat = (
        f" {lacking} have no other fact about their subject, so can't be called fact-specific."
        if lacking
        else ""
    )
    zeroing = f"Zeroing each fact's neurons, {labels['neurons'].mean():.0f} on average,"
    return [f"Verdicts on {len(labels)} facts: {counts}.{caveat}", *_evidence(summary, zeroing, "")]


def _evidence(summary: pd.DataFrame, zeroing: str, p_value: str) -> list[str]:
    formed = summary[summary["n"] > 0]

    def changes(choice: str, tests: list[str]) -> str:
        rows = formed[(formed["choice"] == choice) & formed["test"].isin(tests)]
        return ", ".join(
            f"{NAMES.get(row.test, 'that answer')} {row.change:+z.0%}" for row in rows.itertuples()
        )

    controls = [test for test in NAMES if test not in _UNSEEN]
    sentences = [
        f"{zeroing} changes the probability of {changes('located', _UNSEEN)}; "
        f"matched random neurons: {changes('random', _UNSEEN)}{p_value}.",
        f"Controls that took no part in the choice: {changes('located', controls)}.",
    ]
    if missing := [NAMES[test] for test in summary["test"][summary["n"] == 0] if test in NAMES]:
        sentences[-1] += f" Missing: {', '.join(missing)}."
    if null := changes("null", [*_UNSEEN, "wrong_answer"]):
        sentences.append(f"The same search, aimed at a wrong answer: {null}.")
    if rival := changes("rival", [*_UNSEEN, "same_relation", "same_answer", "same_subject"]):
        sentences.append(f"The same search among attention's channels: {rival}.")
    patches = formed[formed["choice"] == "located"].set_index("test")
    if "patch_subject" in patches.index:
        gains = -patches["loss"]
        sentence = (
            "Patched into other subjects' prompts, the neurons move this answer by "
            f"{gains['patch_subject']:+z.1f} nats at the subject and {gains['patch_answer']:+z.1f} at the "
            "answer"
        )
        if "patch_other_facts" in patches.index:
            sentence += f"; those subjects' other facts: {patches['change']['patch_other_facts']:+z.0%}"
        sentences.append(sentence + ".")
    return sentences
