import logging

import pytest

import ffnmem
from ffnmem import Fact, Run
from ffnmem.runs import chunks
from tests.runs.stand_ins import FACTS, StandIn, draw

FORWARDS, BACKWARDS = "The capital of [X] is", "[Y] is the capital of [X]."


@pytest.fixture(autouse=True)
def _one_item_a_chunk(monkeypatch):
    monkeypatch.setattr(chunks.Pace, "record", lambda *_: None)


@pytest.mark.parametrize("saved", [0, 2])
def test_skipped_prompts_are_counted_over_the_whole_run(tiny, tmp_path, caplog, saved):
    facts = [
        Fact(BACKWARDS, "Paris", subject="France"),
        Fact(FORWARDS, "Rome", subject="Italy", paraphrases=[BACKWARDS]),
        Fact(FORWARDS, "Lima", subject="Peru"),
        Fact(FORWARDS, "Tokyo", subject="Japan", paraphrases=[BACKWARDS]),
    ]
    score = ffnmem.splits()(lambda model, facts: ffnmem.score(model, facts))
    score(tiny("gpt2"), facts)
    (direct,) = caplog.messages
    assert direct.startswith("Skipped 3 of 6 prompts")
    if saved:
        Run(tmp_path).table("t", score, tiny("gpt2"), facts)
        for path in sorted(tmp_path.glob("chunks/*/*.zip"))[saved:]:
            path.unlink()
    caplog.clear()
    Run(tmp_path).table("t", score, tiny("gpt2"), facts)
    assert caplog.messages == [f"t: {direct}"]


def test_another_warning_is_said_once(tmp_path, caplog):
    @ffnmem.splits()
    def wary(model, facts):
        logging.getLogger("ffnmem").warning("%s is odd.", facts[0].answer)
        return draw(model, facts)

    Run(tmp_path).table("t", wary, StandIn(), FACTS[:3])
    assert caplog.messages == ["t: In 3 of 3 chunks, for example: answer 2 is odd."]
