"""Every verb at a usual size and at ten times that: how its time and its memory grow."""

from functools import partial

import numpy as np
from _timing import measured
from _verbs import distinct_facts, from_command_line


def main() -> None:
    _, verbs = from_command_line(__doc__, "distilbert/distilgpt2")
    print("| Verb | Facts | Seconds | Growth | MB |")
    for name, verb in verbs.items():
        usual = max(1, verb.many // 4)
        verb.call(distinct_facts(1))
        facts = distinct_facts(10 * usual)
        tenths = [facts[start : start + usual] for start in range(0, len(facts), usual)]
        few = [measured(partial(verb.call, own))[1:] for own in (tenths if verb.uneven else tenths[:1])]
        (quick, small), (_, slow, large) = np.mean(few, 0), measured(partial(verb.call, facts))
        sizes = f"{usual} → {10 * usual} | {quick:.2f} → {slow:.2f} | {slow / quick:.1f}×"
        print(f"| `{name}` | {sizes} | {small / 1e6:.0f} → {large / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
