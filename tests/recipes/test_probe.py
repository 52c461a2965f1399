from dataclasses import replace

import pytest

import ffnmem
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


def test_a_probe_leads_with_the_verdict_and_lists_its_neurons(probe):
    lines = repr(probe).splitlines()
    assert lines[0].startswith("Yes. The FFNs at Farmer Ada carry")
    for layer, neuron in planted.neurons(planted.FACTS[0]):
        assert any(
            f"Layer {layer}, neuron {neuron}: is highest for the subject Farmer Ada" in line for line in lines
        )
    assert "correct" not in repr(probe)
    assert "led by 2.0" in repr(probe)
    head = probe.tables["heads"].iloc[0]
    assert (head["attends"], head["falls"].split()[0]) == ("Ada", "'apples'")
    lens = next(part for part in probe.parts if part.title == "Logit lens")
    assert "from attention of layer 2" in lens.text[-1]


@needs_chromium
def test_the_circuit_responds_in_a_browser(probe, tmp_path):
    seen = visit(probe.save(tmp_path / "run"), tmp_path, CLICKS)
    ((head,), (neuron,)) = seen["head"], seen["neuron"]
    assert seen["before"] == 0
    assert "Layer 2, head 0" in head
    assert "is highest for the subject Farmer Ada" in neuron
    assert "exact" in seen["effect"]
    assert seen["every"] > seen["lines"] == 1 < seen["units"] <= 3


def test_a_wrong_answer_is_followed_up_with_generated_text(made):
    wrong = replace(planted.FACTS[0], answer="figs", id="wrong")
    probe = ffnmem.probe(made("planted"), wrong, controls=planted.FACTS)
    assert "says “apples" in probe.findings[1]
    assert "and not “figs”" in probe.findings[1]
    assert probe.circuit is None
