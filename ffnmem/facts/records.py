"""Published formats whose records stand alone. A new one is a reader and an entry in `RECORD_FORMATS`."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pandas.api.types import is_list_like

from ffnmem.facts.cells import as_text, is_blank
from ffnmem.facts.entry import Dropped, Entry
from ffnmem.facts.fact import Fact
from ffnmem.facts.wording import language_of

Record = dict[str, Any]


def _known_1000(place: str, record: Record, dropped: Dropped) -> Iterator[Entry]:
    """Meng et al. 2022. `prompt` is used, since it often runs on past `template` to reach the answer."""
    name = f"known/{record['known_id']}"
    fact = _fact(
        [record["prompt"]], [record["attribute"]], record["subject"], record.get("relation_id"), name
    )
    yield Entry(place, fact, numbered=True)


def _counterfact(place: str, record: Record, dropped: Dropped) -> Iterator[Entry]:
    """Meng et al. 2022. The fact has the true answer, and the neighbours share it."""
    paraphrases = _listed(record, "paraphrase_prompts")
    fact, new_answer = _request(record["requested_rewrite"], paraphrases, f"counterfact/{record['case_id']}")
    neighbors = tuple(_listed(record, "neighborhood_prompts"))
    yield Entry(place, fact, new_answer, neighbors, numbered=True)


def _mquake(place: str, record: Record, dropped: Dropped) -> Iterator[Entry]:
    """Zhong et al. 2023. A record is a case: its multi-hop questions follow from all of its rewrites."""
    case = f"mquake/{record['case_id']}"
    answers = _listed(record, "new_answer", "new_answer_alias")
    multi_hop = _fact(_listed(record, "questions"), answers, None, "multi_hop", f"{case}/multi_hop")
    hops = [hop for field in ("single_hops", "new_single_hops") for hop in _items(record.get(field))]
    aliases = {as_text(hop["answer"], "answer"): _listed(hop, "answer_alias") for hop in hops}
    for number, request in enumerate(record["requested_rewrite"]):
        fact, new_answer = _request(request, _listed(request, "question"), f"{case}/{number}")
        yield Entry(
            place,
            replace(fact, aliases=aliases.get(fact.answer, ())),
            new_answer,
            new_aliases=tuple(aliases.get(new_answer, ())),
            portability=(multi_hop,),
            case=case,
            numbered=True,
        )


def _request(request: Record, paraphrases: list[str], name: str) -> tuple[Fact, str]:
    """The fact and the new answer of a `requested_rewrite`."""
    prompts, answer = [request["prompt"], *paraphrases], request["target_true"]["str"]
    fact = _fact(prompts, [answer], request["subject"], request.get("relation_id"), name)
    return fact, as_text(request["target_new"]["str"], "new answer")


def _zsre(place: str, record: Record, dropped: Dropped) -> Iterator[Entry]:
    """Levy et al. 2017, in MEND's split. The one neighbour is an unrelated question with its own answer."""
    answers = _listed(record, "answers") or [""]
    prompts = [as_text(record["src"], "prompt"), *_listed(record, "rephrase")]
    new_answer = next(iter(_listed(record, "alt")), "")
    name = f"zsre/{record['subject']}/{_digest(*prompts, answers[0], new_answer)}"
    fact = _fact(prompts, answers, record["subject"], None, name)
    unrelated = map(Fact, _listed(record, "loc"), _listed(record, "loc_ans"))
    following = _tests(record, "portability", dropped)
    yield Entry(place, fact, new_answer, tuple(unrelated), portability=following, numbered=True)


def _knowedit(place: str, record: Record, dropped: Dropped) -> Iterator[Entry]:
    """Zhang et al. 2024, and EasyEdit's layout, which CKnowEdit (Fang et al. 2024) shares.

    CKnowEdit's `target_old` is a model's mistake, so there the new answer is the true one.
    """
    prompts = [as_text(record["prompt"], "prompt"), *_listed(record, "rephrase_prompt", "rephrase")]
    # EasyEdit writes this token where it has no old answer.
    old = [text for text in _listed(record, "ground_truth", "target_old") if text != "<|endoftext|>"]
    new = _listed(record, "target_new") or [""]
    correction = "target_old" in record
    subject = "".join(f"{text}/" for text in _listed(record, "subject"))
    kept, following = _tests(record, "locality", dropped), _tests(record, "portability", dropped)
    digest = _digest(*prompts, *old, *new, *(test.id for test in kept + following))
    name = f"{'cknowedit' if correction else 'knowedit'}/{subject}{digest}"
    yield Entry(
        place,
        _fact(prompts, old or new, record.get("subject"), None, name),
        new[0],
        neighbors=kept,
        new_aliases=tuple(new[1:]),
        portability=following,
        insertion=not old,
        correction=correction,
        numbered=True,
    )


def _wikibio(place: str, record: Record, dropped: Dropped) -> Iterator[Entry]:
    """KnowEdit's WikiBio part, which has other names for the same fields."""
    fields = {"prompt": record["text"], "target_new": record["labels"], "subject": record["concept"]}
    return _knowedit(place, record | fields, dropped)


def _tests(record: Record, field: str, dropped: Dropped) -> tuple[Fact, ...]:
    """The `locality` or `portability` tests. Where they are filed by kind, the kind is their relation."""
    given = record.get(field)
    by_kind = isinstance(given, Mapping) and not given.keys() & {"prompt", "New Question"}
    kinds = dict(given) if by_kind else {None: given}  # type: ignore[arg-type]
    tests = [(kind, test) for kind, listed in kinds.items() for test in _items(listed)]
    if prompts := _listed(record, f"{field}_prompt"):
        tests.append((None, {"prompt": prompts, "answer": record.get(f"{field}_ground_truth")}))
    facts = []
    for kind, test in tests:
        prompts = _listed(test, "prompt", "New Question")
        answers = _listed(test, "ground_truth", "answer", "New Answer")
        if prompts and answers:
            facts.append(_fact(prompts, answers, None, kind, ""))
        else:
            dropped[f"{field} tests without a prompt or an answer"] += 1
    return tuple(facts)


def _lre(place: str, record: Record, dropped: Dropped) -> Iterator[Entry]:
    """Hernandez et al. 2024. A record is a relation, and its zero-shot templates follow the others."""
    relation = as_text(record["name"], "name")
    templates = [*_listed(record, "prompt_templates"), *_listed(record, "prompt_templates_zs")]
    for sample in record["samples"]:
        subject, answer = (_unescaped(as_text(sample[field], field)) for field in ("subject", "object"))
        yield Entry(place, _fact(templates, [answer], subject, relation, f"{relation}/{subject}/{answer}"))


def _fact(prompts: list[str], answers: list[str], subject: object, relation: str | None, name: str) -> Fact:
    """The first prompt and answer, with the others as paraphrases and aliases."""
    subject = "" if is_blank(subject) else as_text(subject, "subject")
    prompt, *paraphrases = dict.fromkeys(as_text(prompt, "prompt") for prompt in prompts)
    return Fact(
        prompt,
        as_text(answers[0], "answer"),
        aliases=answers[1:],
        subject=subject or None,
        relation=relation,
        paraphrases=paraphrases,
        language=language_of(prompt.replace(subject, "")),
        id=name,
    )


def _listed(record: Record, *fields: str) -> list[str]:
    """The texts of optional fields, be each one text, a list or lists within a list."""
    return [as_text(item, field) for field in fields for item in _items(record.get(field))]


def _items(value: Any) -> list[Any]:
    if is_list_like(value) and not isinstance(value, Mapping):
        return [item for part in value for item in _items(part)]
    return [] if is_blank(value) else [value]


def _digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:8]


def _unescaped(text: str) -> str:
    """Some of LRE's labels were escaped twice: `Bogot\\\\u00e1`."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), text)


# Each format's name, the fields by which it is recognised, and its reader. The first that fits is taken.
RECORD_FORMATS: dict[str, tuple[set[str], Callable[[str, Record, Dropped], Iterator[Entry]]]] = {
    "known_1000": ({"known_id", "attribute"}, _known_1000),
    "MQuAKE": ({"case_id", "requested_rewrite", "questions"}, _mquake),
    "CounterFact": ({"case_id", "requested_rewrite"}, _counterfact),
    "zsRE": ({"src", "answers"}, _zsre),
    "LRE": ({"prompt_templates", "samples"}, _lre),
    "KnowEdit": ({"prompt", "target_new"}, _knowedit),
    "WikiBio": ({"text", "labels", "concept"}, _wikibio),
}
