"""Seeded JSON Schemas, and a checkpoint of random weights that can finish a value of each."""

import random

from support.models import write_random_model
from support.probe import byte_tokenizer
from support.scripted import END

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Tokens that span the parts of a grammar.
PIECES = ['", "', '"}', '": ', "],", "true", "null", "00", "\\n", "é", "\n</parameter>\n"]
NAMES = ["a", "name", "two words", 'quo"te', "größe", "type", "items", "a/b"]
PATTERNS = ["^[a-c]{2,4}$", r"^\d+-\d+$", "^(on|off)$", "^.{1,3}$", "[^x]+", "^[à-ü]+$", r"^\S \w$"]
FORMATS = ["date", "date-time", "uuid", "ipv4", "duration", "email"]


def grammar_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(PIECES)
    tokenizer.add_special_tokens([*TAGS, "<|turn|>"])
    return tokenizer


def token_id(text):
    return grammar_tokenizer().token_to_id(text)


def bias(value, *texts):
    return {str(token_id(text)): value for text in texts}


CLOSING = bias(5, END, '"', ",", "]", "}", PIECES[-1], "</think>")


def write_grammar_model(folder):
    tokenizer = grammar_tokenizer()
    shape = {"eos_token_id": token_id(END), "vocab_size": tokenizer.get_vocab_size()}
    return write_random_model(folder, tokenizer=tokenizer, **shape)


def random_regex(rng, depth=3):
    if depth == 0:
        return rng.choice([*"abc", "é", "[àb]", r"\.", "[^a-y]", r"\d"])
    parts = [random_regex(rng, rng.randrange(depth)) for _ in range(2)]
    counts = ["", "?", "*", "+", "{2}", "{2,}", "{0,2}"]
    counts += ["{1,130}"] if depth == 1 else []
    return "(" + rng.choice(["", "", "|"]).join(part + rng.choice(counts) for part in parts) + ")"


def random_string(rng):
    low = rng.randrange(4)
    rules = [
        {},
        {"minLength": low, "maxLength": low + rng.choice([0, 1, 5, 200])},
        {"pattern": rng.choice(PATTERNS)},
        {"format": rng.choice(FORMATS)},
        {"enum": rng.sample(NAMES, 3)},
    ]
    return {"type": "string"} | rng.choice(rules)


def random_scalar(rng):
    low = rng.randrange(-300, 300)
    high = low + rng.randrange(8, 500)
    return rng.choice(
        [
            random_string(rng),
            random_string(rng),
            {"type": "integer"},
            {"type": "integer", "minimum": low, "exclusiveMaximum": high},
            {"type": "integer", "minimum": low, "maximum": high, "multipleOf": 7},
            {"type": "number", "exclusiveMinimum": low / 8, "maximum": high / 8},
            {"type": "boolean"},
            {"type": ["string", "null"]},
            {"type": "integer", "enum": [1, "one", 2]},
            {"enum": [1.5, None, "x", [1], {"k": True}]},
            {"const": rng.choice(NAMES)},
        ]
    )


def random_object(rng, depth):
    names = rng.sample(NAMES, rng.randrange(1, 4))
    properties = {name: random_value(rng, depth - 1) for name in names}
    required = [name for name in names if rng.random() < 0.7]
    schema = {"type": "object", "properties": properties, "required": required}
    return schema | rng.choice([{}, {"additionalProperties": False}, {"required": [*names, "x"]}])


def random_value(rng, depth):
    kind = rng.randrange(9) if depth > 0 else None
    if kind in (0, 1):
        return random_object(rng, depth)
    if kind == 2:
        low = rng.randrange(3)
        items = random_value(rng, depth - 1)
        return {
            "type": "array",
            "items": items,
            "minItems": low,
            "maxItems": rng.choice([2, 4, 200]),
        }
    if kind == 3:
        return {"type": "array", "prefixItems": [random_scalar(rng), {}], "items": False}
    if kind == 4:
        return {"anyOf": [random_value(rng, depth - 1), {"type": "null"}]}
    if kind == 5:
        return {"type": "object", "additionalProperties": random_scalar(rng)}
    if kind == 6:
        return {"$ref": "#/$defs/link", "description": "A list"}
    return random_scalar(rng)


def random_schema(seed):
    rng = random.Random(seed)
    rest = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/link"}]}
    link = {"type": "object", "properties": {"v": random_scalar(rng), "rest": rest}}
    return random_object(rng, 3) | {"$defs": {"link": link | {"required": ["v"]}}}
