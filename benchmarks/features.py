"""Inputs for the comparisons of a feature with the same job without it, and their floors."""

import functools
import itertools
import random

from beam_llm.planning.cache import floor_tokens
from benchmarks.workloads import Words, fixed_length, read_lines

PROMPTS = {
    "summary": "{{ passage }}\n\nSummary:",
    "title": "{{ passage }}\n\nA title for this passage:",
    "people": "{{ passage }}\n\nThe people that it names:",
    "topic": "{{ passage }}\n\nIts topic, in one word:",
}
# The column that no two rows share comes first, so nothing after it is ever cached.
WORST_ORDER = ("review", "customer", "product", "brand", "category")
FIELDS_TEMPLATE = "Rate this review.\n{{ fields }}\nRating:"
CHOICES = ("Positive", "Negative", "Neutral")
LABEL_TEMPLATE = "Classify the review as Positive, Negative or Neutral.\nReview: {{ review }}\nSentiment:"

_THINGS = ("kettle", "lamp", "chair", "phone", "novel", "jacket", "camera", "hotel", "pizza", "film")
_VERDICTS = (
    *("was wonderful", "is the best I know", "made me happy", "is great value", "was a delight"),
    *("beat my hopes", "is excellent", "was fine, in the end", "is better than it looks", "won me over"),
    *("was awful", "is the worst I know", "made me angry", "is a waste of money", "was a letdown"),
    *("fell short", "is terrible", "was dull, in the end", "is worse than it looks", "put me off"),
)


def passages(path, count):
    distinct = list(dict.fromkeys(row["context"] for row in read_lines(path)))
    return [{"passage": passage, "params": fixed_length()} for passage in distinct[:count]]


def joint_floor(rows, encode, block_size):
    texts = (text.replace("{{ passage }}", row["passage"]) for row in rows for text in PROMPTS.values())
    return floor_tokens(map(encode, texts), block_size)


def joined_table(count):
    """Reviews joined to their customers and products. A product has one brand, and a brand one category."""
    words, source = Words(), random.Random(0)

    def table(name, size, tokens, parents=({},)):
        return [{name: words(tokens).strip(), **source.choice(parents)} for _ in range(max(size, 1))]

    brands = table("brand", count // 60, 64, table("category", count // 240, 64))
    products, customers = table("product", count // 12, 96, brands), table("customer", count // 4, 12)
    return [
        {**review, **source.choice(customers), "params": fixed_length()}
        for review in table("review", count, 16, products)
    ]


def field_lines(order):
    """The template that shows the fields in this order."""
    return FIELDS_TEMPLATE.replace("{{ fields }}", "\n".join(f"{name}: {{{{ {name} }}}}" for name in order))


def best_order_floor(rows, encode, block_size):
    """The least floor of all orders. No token spans two lines, so each line is encoded once."""
    encode = functools.cache(encode)
    head, tail = map(encode, FIELDS_TEMPLATE.split("{{ fields }}\n"))

    def prompt(row, order):
        return [*head, *itertools.chain(*(encode(f"{name}: {row[name]}\n") for name in order)), *tail]

    orders = itertools.permutations(WORST_ORDER)
    return min(floor_tokens((prompt(row, order) for row in rows), block_size) for order in orders)


def reviews(count):
    texts = [f"The {thing} {verdict}." for thing in _THINGS for verdict in _VERDICTS]
    random.Random(0).shuffle(texts)
    return [{"review": text} for text in texts[:count]]
