"""Published formats whose records stand alone. A new one is a reader and an entry in `RECORD_FORMATS`."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from ffnmem.facts.cells import as_text, is_blank
from ffnmem.facts.entry import Entry
from ffnmem.facts.fact import Fact
from ffnmem.facts.wording import language_of

Record = dict[str, Any]


def _known_1000(place: str, record: Record) -> Iterator[Entry]:
    """Meng et al. 2022. `prompt` is used, since it often runs on past `template` to reach the answer."""
    name = f"known/{record['known_id']}"
    fact = _fact([record["prompt"]], record["attribute"], record["subject"], record.get("relation_id"), name)
    yield Entry(place, fact, numbered=True)


def _counterfact(place: str, record: Record) -> Iterator[Entry]:
    """Meng et al. 2022. The fact has the true answer, and the neighbours share it."""
    request = record["requested_rewrite"]
    fact = _fact(
        [request["prompt"], *_listed(record, "paraphrase_prompts")],
        request["target_true"]["str"],
        request["subject"],
        request.get("relation_id"),
        f"counterfact/{record['case_id']}",
    )
    neighbors = tuple(_listed(record, "neighborhood_prompts"))
    yield Entry(place, fact, as_text(request["target_new"]["str"], "new answer"), neighbors, numbered=True)


def _zsre(place: str, record: Record) -> Iterator[Entry]:
    """Levy et al. 2017, in MEND's split. The one neighbour is an unrelated question with its own answer."""
    answer, *_ = _listed(record, "answers") or [""]
    prompts = [as_text(record["src"], "prompt"), *_listed(record, "rephrase")]
    new_answer = next(iter(_listed(record, "alt")), "")
    digest = hashlib.sha256("\n".join([*prompts, answer, new_answer]).encode()).hexdigest()[:8]
    fact = _fact(prompts, answer, record["subject"], None, f"zsre/{record['subject']}/{digest}")
    unrelated = map(Fact, _listed(record, "loc"), _listed(record, "loc_ans"))
    yield Entry(place, fact, new_answer, tuple(unrelated), numbered=True)


def _lre(place: str, record: Record) -> Iterator[Entry]:
    """Hernandez et al. 2024. A record is a relation, and its zero-shot templates follow the others."""
    relation = as_text(record["name"], "name")
    templates = [*_listed(record, "prompt_templates"), *_listed(record, "prompt_templates_zs")]
    for sample in record["samples"]:
        subject, answer = (_unescaped(as_text(sample[field], field)) for field in ("subject", "object"))
        yield Entry(place, _fact(templates, answer, subject, relation, f"{relation}/{subject}/{answer}"))


def _fact(prompts: list[str], answer: str, subject: str, relation: str | None, name: str) -> Fact:
    subject = as_text(subject, "subject")
    prompt, *paraphrases = dict.fromkeys(as_text(prompt, "prompt") for prompt in prompts)
    return Fact(
        prompt,
        as_text(answer, "answer"),
        subject=subject or None,
        relation=relation,
        paraphrases=paraphrases,
        language=language_of(prompt.replace(subject, "")),
        id=name,
    )


def _listed(record: Record, field: str) -> list[str]:
    """An optional field's texts, be it one or a list."""
    value: Any = record.get(field)
    items = [] if is_blank(value) else [value] if isinstance(value, str) else value
    return [as_text(item, field) for item in items if not is_blank(item)]


def _unescaped(text: str) -> str:
    """Some of LRE's labels were escaped twice: `Bogot\\\\u00e1`."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), text)


# Each format's name, the fields by which it is recognised, and its reader.
RECORD_FORMATS: dict[str, tuple[set[str], Callable[[str, Record], Iterator[Entry]]]] = {
    "known_1000": ({"known_id", "attribute"}, _known_1000),
    "CounterFact": ({"case_id", "requested_rewrite"}, _counterfact),
    "zsRE": ({"src", "answers"}, _zsre),
    "LRE": ({"prompt_templates", "samples"}, _lre),
}
