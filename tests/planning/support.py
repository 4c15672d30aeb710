"""A model whose every word is one token, and tables whose costs can be worked out by hand."""

import random

from tests.models.folders import write_model

BLOCK = 4
WORDS = [f"w{number}" for number in range(3000)]
CHAT_TEMPLATE = (
    "{{ bos_token }} {% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
CONTEXT_FIRST = "Passage: {{ context }}\n\nQuestion: {{ question }}"
QUESTION_FIRST = "Question: {{ question }}\n\nPassage: {{ context }}"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "hidden_size": 512,
    "max_position_embeddings": 4096,
}


def tokenizer():
    """It adds <s> to plain text, and was saved with a truncation that the engine would ignore."""
    names = ["<unk>", "<s>", "system", "user", "assistant", "Passage:", "Question:", *WORDS]
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "WordLevel",
            "vocab": {name: at for at, name in enumerate(names)},
            "unk_token": "<unk>",
        },
    }


def word_model(folder, changes=None):
    files = {
        "config.json": CONFIG,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"chat_template": CHAT_TEMPLATE, "bos_token": {"content": "<s>"}},
    }
    return write_model(folder, files | (changes or {}))


def words(count, seed):
    return " ".join(random.Random(seed).sample(WORDS, count))


def questions(passages=10, each=5):
    """Shuffled rows. With CONTEXT_FIRST a prompt has 47 tokens, of which a passage's share 10 blocks."""
    rows = [
        {"id": f"{p}-{q}", "context": words(37, f"p{p}"), "question": words(5, f"q{p}-{q}")}
        for p in range(passages)
        for q in range(each)
    ]
    random.Random(0).shuffle(rows)
    return rows


def cache_of(blocks):
    return {"vllm_server_kwargs": {"block-size": BLOCK, "num-gpu-blocks-override": blocks}}
