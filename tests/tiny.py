"""Tiny random models of every tested architecture, with tokenizers trained on the bundled facts."""

from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import ffnmem
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.facts.wording import fill
from tests.architectures import BLOCK, CONFIGS, CONTEXT, GROUPED, SIZE  # noqa: F401
from tests.oracle import loader_for

# The quick tests' sample. `tests/architectures.py` has them all.
ARCHITECTURES = ["gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "gemma2", "bloom", "bert", "roberta"]
MASKED = ["bert", "roberta"]


def _texts():
    facts = ffnmem.load_facts("bundled")
    sentences = [fill(p, f.answer, f.subject).text for f in facts for p in (f.prompt, *f.paraphrases)]
    return sentences + bundled_corpus(None)


@cache
def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<s>", "<pad>", "</s>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_texts(), trainer)
    return tokenizer.to_str()


def _word_piece():
    """Whole words and single characters, listed because the WordPiece trainer isn't repeatable."""
    normalizer, splitter = normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()
    words = {
        word for text in _texts() for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
    }
    letters = {chr(code) for code in range(33, 127)}
    pieces = sorted(words | letters | {f"##{letter}" for letter in letters})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    return hf.BertTokenizer(vocab={piece: i for i, piece in enumerate(vocabulary)}, do_lower_case=False)


def tokenizer_for(architecture):
    if architecture == "bert":
        return _word_piece()
    tokenizer = Tokenizer.from_str(_byte_level())
    if architecture in ("roberta", "xlm_roberta", "modernbert"):
        tokenizer.post_processor = processors.RobertaProcessing(
            ("</s>", 2), ("<s>", 0), add_prefix_space=False
        )
    elif architecture in ("llama", "gemma2"):
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def save(architecture, folder, dtype=torch.float32, **settings):
    """Write a tiny model whose biases and norms are random too, so that forgetting one shows."""
    tokenizer = tokenizer_for(architecture)
    kind, size = CONFIGS[architecture]
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = {**ids, "vocab_size": len(tokenizer) + 1, **settings}
    options = {**size, "text_config": size["text_config"] | text} if "text_config" in size else size | text
    config = hf.AutoConfig.for_model(kind, **options)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        loader = hf.AutoModelForImageTextToText if "text_config" in size else loader_for(config)
        model = loader.from_config(config)
        scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for weight in (*model.parameters(), *scalars):
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
