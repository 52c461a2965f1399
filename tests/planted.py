"""Tiny GPT-2s with weights set by formula, so that the place of every fact is known.

Each of 24 farmers likes, sells and grows one of six fruits: "Farmer Ada grows" → "figs". The subject's last
token holds one slot per relation. In `MOVING_LAYER`, the relation's head carries its slot to the verb, where
the unembedding reads it. The kinds differ only in what fills the slots:

    "planted"   three neurons of `LAYER` for each fact: `neurons(fact)`
    "subjects"  the neurons of the subject's first fact fill all three of its slots
    "blank"     nothing, so the model knows no fact
    "twin"      the subject's word embedding, so no fact is in an FFN
    "re-embedded"  the heads' own weights, from a code for the name that those neurons write

A fourth head repeats the name after "Farmer". In the last kind it reads the FFN's code, and otherwise the
word.

In every kind the same neurons fire for a subject; those that hold no fact have small random values.
"""

# ruff: noqa: SIM905
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from ffnmem import Fact

KINDS = ("planted", "subjects", "blank", "twin", "re-embedded")
LAYERS, LAYER, MOVING_LAYER = 4, 1, 2
WIDTH, HEADS, NEURONS, PER_FACT = 160, 4, 256, 3

NAMES = (
    "Ada Ben Cy Dot Eli Fay Gus Hal Ida Jo Kit Lee Max Ned Oz Pam Quin Roy Sue Ted Una Val Wes Zoe".split()
)
FRUITS = ["apples", "pears", "plums", "figs", "limes", "dates"]
VERBS = {
    "likes": ["likes", "loves", "enjoys", "prefers"],
    "sells": ["sells", "trades", "offers", "exports"],
    "grows": ["grows", "farms", "plants", "harvests"],
}
FRAMES = ["[X] {}", "They say that [X] {}", "[X] now mostly {}", "Every year [X] happily {}"]
OTHER_WORDS = "[UNK] Farmer They say that now mostly Every year happily is a the of and in to . ,".split()
WORDS = [*OTHER_WORDS, *NAMES, *FRUITS, *(verb for verbs in VERBS.values() for verb in verbs)]

FACTS = [
    Fact(
        FRAMES[0].format(verbs[0]),
        FRUITS[(s + r * (1 + s // 6 % 2)) % len(FRUITS)],
        subject=f"Farmer {name}",
        relation=relation,
        paraphrases=[frame.format(verb) for frame, verb in zip(FRAMES[1:], verbs[1:], strict=True)],
        language="en",
        id=f"{relation}/{name}",
    )
    for s, name in enumerate(NAMES)
    for r, (relation, verbs) in enumerate(VERBS.items())
]
_PLACES = torch.randperm(NEURONS, generator=torch.Generator().manual_seed(0)).tolist()


def neurons(fact):
    """The (layer, neuron) pairs in which the "planted" kind keeps a fact."""
    start = PER_FACT * FACTS.index(fact)
    return [(LAYER, neuron) for neuron in _PLACES[start : start + PER_FACT]]


def save(folder, kind="planted"):
    """Write a checkpoint and its tokenizer, and return the folder."""
    assert kind in KINDS
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict.fromkeys(["unk_token", "eos_token", "bos_token", "pad_token"], "[UNK]")
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    config = hf.GPT2Config(
        vocab_size=len(WORDS),
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        n_inner=NEURONS,
        n_positions=128,
        initializer_range=0.02,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = hf.GPT2LMHeadModel(config)
        _set_weights(model, kind)
    model.save_pretrained(folder)
    return folder


def _set_weights(model, kind):
    # Orthonormal directions with mean zero, which a layer norm only rescales. A word's length is that of a
    # normalised vector, so the first norm that it meets changes little.
    basis = torch.linalg.qr(torch.cat([torch.ones(WIDTH, 1), torch.randn(WIDTH, WIDTH - 1)], 1))[0].T[1:]
    sizes = [len(NAMES), len(VERBS), len(VERBS) * len(FRUITS), len(FRUITS), 1, len(NAMES), len(NAMES), 1, 1]
    name, verb, slot, said, (person,), code, repeated, (title,), (plain,), spare = basis.split(
        [*sizes, len(basis) - sum(sizes)]
    )
    slot, unit = slot.view(len(VERBS), len(FRUITS), WIDTH), WIDTH**0.5

    words = model.transformer.wte.weight
    words[:] = unit * torch.nn.functional.normalize(torch.randn(len(WORDS), len(spare)) @ spare)
    for s, word in enumerate(NAMES):
        words[WORDS.index(word)] = unit * (0.8 * name[s] + 0.6 * person)
    for r, verbs in enumerate(VERBS.values()):
        for row in map(WORDS.index, verbs):
            words[row] = 0.6 * words[row] + 0.8 * unit * verb[r]
    words[WORDS.index("Farmer")] = 0.6 * words[WORDS.index("Farmer")] + 0.8 * unit * title

    ffn = model.transformer.h[LAYER].mlp
    for number, fact in enumerate(FACTS):
        s, r = divmod(number, len(VERBS))
        own = [neuron for _, neuron in neurons(fact)]
        ffn.c_fc.weight[:, own] = (10 / unit * name[s])[:, None]
        ffn.c_fc.bias[own] = -5.0  # fires with 3 for its subject
        memory = unit * (0.7 * slot[r, FRUITS.index(fact.answer)] + 0.4 * person)
        if kind == "twin":
            words[WORDS.index(NAMES[s])] += 0.3 * memory
        elif kind == "re-embedded":
            ffn.c_proj.weight[own] += unit * (1.2 * code[s] + 1.2 * person) / (3 * len(VERBS) * PER_FACT)
        elif kind != "blank":
            holders = own if kind == "planted" else [neuron for _, neuron in neurons(FACTS[number - r])]
            ffn.c_proj.weight[holders] += memory / (3 * PER_FACT)

    attention, size = model.transformer.h[MOVING_LAYER].attn, WIDTH // HEADS
    queries, keys, values = attention.c_attn.weight.view(WIDTH, 3, HEADS, size).unbind(1)
    for r in range(len(VERBS)):
        queries[:, r, 0] = 9 / unit * (2 * verb[r] - verb.sum(0))  # the other relations' heads look away
        keys[:, r, 0] = 9 / unit * person
        values[:, r, : len(FRUITS)] = slot[r].T
        if kind == "re-embedded":
            answers = torch.tensor([FRUITS.index(fact.answer) for fact in FACTS[r :: len(VERBS)]])
            values[:, r, : len(FRUITS)] = 0.7 * code.T @ torch.eye(len(FRUITS))[answers]
        attention.c_proj.weight[r * size : r * size + len(FRUITS)] = (2.4 if kind == "twin" else 1.5) * said
    queries[:, -1, 0], keys[:, -1, 0] = 9 / unit * (2 * title - verb.sum(0)), 9 / unit * person
    values[:, -1, : len(NAMES)] = (code if kind == "re-embedded" else 1.8 * name).T
    attention.c_proj.weight[-size:][: len(NAMES)] = 1.5 * repeated
    model.lm_head.weight[[WORDS.index(word) for word in NAMES]] = 12 * repeated / unit
    # Any word that is no verb and no name is followed by "Farmer".
    others = [n for n, word in enumerate(OTHER_WORDS) if word != "Farmer"]
    words[others] = 0.6 * words[others] + 0.8 * unit * plain
    model.lm_head.weight[WORDS.index("Farmer")] = 9 * plain / unit

    fruits = [WORDS.index(fruit) for fruit in FRUITS]
    model.lm_head.weight[fruits] = (12 * said + 3 * verb.sum(0)) / unit
