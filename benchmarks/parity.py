"""How far ffnmem's log-probabilities are from plain `transformers` on pretrained models."""

import sys
from pathlib import Path

import ffnmem
from ffnmem.model.prompts import encode

MODELS = {
    "openai-community/gpt2": "en",
    "EleutherAI/pythia-160m": "en",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "en",
    "google-bert/bert-base-cased": "en",
    "google-bert/bert-base-chinese": "zh",
}


def main() -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.oracle import Oracle, scaled

    for name, language in MODELS.items():
        model, oracle = ffnmem.load_model(name), Oracle(name)
        chosen = ffnmem.load_facts("bundled", language=language, limit=8)
        facts = [ffnmem.Fact(fact.prompt, fact.answer) for fact in chosen]
        neurons = ffnmem.attribute(model, facts, method="gradient", top_k=20)
        gaps = []
        for prompt, row in zip(
            encode(model, facts), ffnmem.ablate(model, facts, neurons).itertuples(), strict=True
        ):
            pairs = neurons.loc[neurons["fact"] == row.fact, ["layer", "neuron"]].to_numpy()
            zeroed = oracle.of(prompt, scaled(pairs, prompt.positions("all"))).item()
            gaps += [abs(row.logprob_before - oracle.of(prompt).item()), abs(row.logprob_after - zeroed)]
        print(f"{name}: largest gap {max(gaps):.1e} nats, before and after zeroing 20 neurons of 8 facts")


if __name__ == "__main__":
    main()
