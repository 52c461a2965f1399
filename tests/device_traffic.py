"""How often the verbs would wait for a GPU: `python -m tests.device_traffic`.

It counts the copies to a simulated device and the syncs with it, and fails if they grow with the work.
"""

import tempfile

import ffnmem
from ffnmem import Fact
from tests import simulated_device, tiny

FACT = Fact("The capital of France is", "Paris", subject="France")
TEXTS = [f"Some {'very ' * (number % 5)}plain words, number {number}." for number in range(24)]
NEURONS = [(0, 1), (1, 2), (2, 3)]
MOST_COPIES, MOST_SYNCS = 30, 25


def calls(model, much):
    """Each call by name. With `much`, it has more points or more texts."""

    def attribute(method, **options):
        return lambda: ffnmem.attribute(model, FACT, method=method, top_k=5, **options)

    methods = ["verified", "gradient", "direct", "logprob_increase"]
    return {
        "score": lambda: ffnmem.score(model, FACT),
        **{method: attribute(method) for method in methods},
        "integrated_gradients": attribute("integrated_gradients", steps=20 if much else 4),
        "mean ablation": lambda: ffnmem.ablate(
            model, FACT, NEURONS, baseline="mean", corpus=TEXTS[:: 1 if much else 8]
        ),
        "trace": lambda: ffnmem.trace(model, FACT, samples=4 if much else 2),
        "knock_out": lambda: ffnmem.knock_out(model, FACT),
    }


def counted(call):
    simulated_device.traffic.clear()
    call()
    return simulated_device.traffic["copies"], simulated_device.traffic["syncs"]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = [tiny.save("gpt2", f"{scratch}/{depth}", num_hidden_layers=depth) for depth in (3, 12)]
        simulated_device.install()
        small, large = (
            {
                name: counted(call)
                for name, call in calls(ffnmem.load_model(folder, device="sim:0"), much).items()
            }
            for much, folder in enumerate(folders)
        )
    for name in small:
        print(
            f"{name}: (copies, syncs) are {small[name]} at 3 layers, and {large[name]} at 12 with more work."
        )
    for name, (copies, syncs) in large.items():
        assert 0 < copies <= MOST_COPIES, name
        assert 0 < syncs <= min(small[name][1], MOST_SYNCS), name


if __name__ == "__main__":
    main()
