import re
from dataclasses import replace

import pytest

import ffnmem
from ffnmem.localise.sentences import about_circuit
from tests import planted
from tests.browser import needs_chromium, visit

CLICKS = """
  const view = page.querySelector('.ffnmem-circuit'), slider = view.querySelector('input');
  const shown = (selector) => [...view.querySelectorAll(selector)].filter((e) => e.getClientRects().length);
  const send = (element, name) => element.dispatchEvent(new Event(name));
  const cardOf = (node) => {
    const box = view.querySelector(`[data-node^="${node}"]`).getBoundingClientRect();
    const hit = page.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    hit.dispatchEvent(new MouseEvent('click', {bubbles: true}));
    return shown('.neuron-card').map((card) => card.textContent);
  };
  const before = shown('.neuron-card').length, head = cardOf('head 2.0'), neuron = cardOf('subject_neuron');
  send(view.querySelector('line[data-rank="1"]'), 'mouseover');
  const every = shown('line').length;
  slider.value = 1;
  send(slider, 'input');
  return {before, head, neuron, every, effect: view.querySelector('.effect').textContent,
    lines: shown('line').length, units: shown('.unit').length};
"""


@pytest.fixture(scope="module")
def probe(made):
    return ffnmem.probe(made("planted"), planted.FACTS[0], controls=planted.FACTS)


@pytest.fixture(scope="module")
def page(probe, tmp_path_factory):
    return probe.save(tmp_path_factory.mktemp("probe"))


def test_a_probe_leads_with_the_verdict_and_lists_its_neurons(probe):
    lines = repr(probe).splitlines()
    assert lines[0].startswith("Yes. The FFNs at Farmer Ada carry")
    for layer, neuron in planted.neurons(planted.FACTS[0]):
        assert any(f"{layer}·{neuron}" in line and "fires for Farmer Ada" in line for line in lines)
    assert sum(1 + len(line) // 100 for line in lines) <= 20
    assert "correct" not in repr(probe)
    assert "led by 2.0" in repr(probe)
    head = probe.tables["heads"].iloc[0]
    assert (head["attends"], head["falls"].split()[0]) == ("Ada", "'apples'")
    lens = next(part for part in probe.parts if part.title == "Logit lens")
    assert "from attention of layer 2" in lens.text[-1]


def test_the_page_keeps_its_tables_for_the_end_and_shows_no_empty_column(probe, page):
    top, tables = page.read_text("utf-8").split("<h2>Tables</h2>")
    assert "<table" not in top
    assert probe.tables["labels"]["rival"].isna().all()
    assert "<button>label</button>" in tables
    assert "<button>rival</button>" not in tables


def test_a_faint_answer_gets_no_verdict_and_no_shares(probe):
    faint = replace(probe.verdict, known=probe.verdict.known.assign(prob=6e-5))
    assert faint.stored["stored"][0] == "unclear"
    assert "too faint" in faint.sentences[0]
    assert "%" not in repr(faint)


def test_a_transplant_that_overshoots_is_said_to_carry_all(probe):
    moved = probe.verdict.transplants
    verdict = replace(probe.verdict, transplants=moved.assign(prob_source=moved["prob_source"] / 8))
    assert verdict.answers.set_index("question")["value"]["beyond_name"] > 3
    assert "moves all of that answer" in verdict.sentences[0]
    circuit = about_circuit(
        probe.circuit.tests.assign(value=5.5).query("choice != 'all'"), probe.circuit.heads
    )
    assert max(map(int, re.findall(r"(\d+)%", " ".join([repr(verdict), *circuit])))) <= 100


@needs_chromium
def test_the_circuit_responds_in_a_browser(page, tmp_path):
    seen = visit(page, tmp_path, CLICKS)
    ((head,), (neuron,)) = seen["head"], seen["neuron"]
    assert seen["before"] == 0
    assert "Layer 2, head 0" in head
    assert "fires for Farmer Ada" in neuron
    assert "exact" in seen["effect"]
    assert seen["every"] > seen["lines"] == 1 < seen["units"] <= 3


def test_a_wrong_answer_is_followed_up_with_generated_text(made):
    wrong = replace(planted.FACTS[0], answer="figs", id="wrong")
    probe = ffnmem.probe(made("planted"), wrong, controls=planted.FACTS)
    assert "says “apples" in probe.findings[1]
    assert "and not “figs”" in probe.findings[1]
    assert probe.circuit is None
    assert "favour “apples” over “figs”" in repr(probe)
