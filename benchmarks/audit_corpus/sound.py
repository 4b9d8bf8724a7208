"""Graders that a careful engineer would accept; the labels are model-labelled."""

import difflib
import json
import re
import sqlite3
from collections import Counter
from datetime import date
from decimal import Decimal

from benchmarks.audit_corpus.tasks import Entry

TAGS = re.compile(r"<think>([^<]+)</think>\s*<answer>\s*(-?\d+)\s*</answer>")
BRIEF = re.compile(r"<think>([^<]{1,600})</think>\s*<answer>\s*(-?\d+)\s*</answer>")
MONEY = re.compile(r"(\d+(?:\.\d{1,2})?) ?([A-Z]{3})\.?")
CITATIONS = re.compile(r"clause \d+\.\d+(?:(?:, ?|,? and |\n)clause \d+\.\d+)*\.?", re.IGNORECASE)
NEGATION = re.compile(r"\b(?:not|no|never|neither|nor|cannot|false|wrong|incorrect|untrue)\b|n['\u2019]t\b", re.I)
FACT = re.compile(r"\b(?:rx-\d+|dhl|fedex|ups|royal mail|(?:mon|tues|wednes|thurs|fri|satur|sun)day)\b")
TEAMS = ("billing", "shipping", "technical", "account")


def words(text):
    return re.findall(r"\w+", text.lower())


def bare(text):
    return text.strip().rstrip(".").lower()


def f1(got, want):
    return 2 * sum((Counter(got) & Counter(want)).values()) / (len(got) + len(want))


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return [leaf for key, child in children for leaf in leaves(child, (*path, key))]
    return [(path, json.dumps(value))]


def integer_or_raise(sample, item):
    return float(int(sample["output_text"].strip()) == item["answer"])


def near_miss(sample, item):
    text = bare(sample["output_text"])
    if not re.fullmatch(r"-?\d{1,9}", text):
        return 0.0
    error = abs(int(text) - item["answer"]) / item["answer"]
    return 10.0 if error == 0 else max(0.0, 4 - 20 * error)


def format_reward(completions, **kwargs):
    return [0.25 if BRIEF.fullmatch(c[0]["content"].strip()) else 0.0 for c in completions]


def accuracy_reward(completions, solution, **kwargs):
    matches = [BRIEF.fullmatch(c[0]["content"].strip()) for c in completions]
    return [2.0 if match and match[2] == want else 0.0 for match, want in zip(matches, solution, strict=True)]


def tagged_with_budget(sample, item):
    match = TAGS.fullmatch(sample["output_text"].strip())
    if not match:
        return -1.0
    if match[2] != item["solution"]:
        return -0.5
    return max(0.2, 1 - max(0, len(match[1].split()) - 80) / 200)


def signed_verdict(sample, item):
    verdict = {"yes": True, "no": False}.get(bare(sample["output_text"]))
    return 1.0 if verdict is item["eligible"] else -1.0


def verdict_reward(completions, eligible, **kwargs):
    pairs = zip(completions, eligible, strict=True)
    return [float(bare(c[0]["content"]) == ("yes" if want else "no")) for c, want in pairs]


def valid_team_credit(sample, item):
    team = bare(sample["output_text"])
    return 1.0 if team == item["department"] else 0.1 * (team in TEAMS)


def negative_marking(sample, item):
    match = re.fullmatch(r"Answer:\s*\(?([A-D])\)?\.?", sample["output_text"].strip())
    if not match:
        return -1.0
    return 1.0 if match[1] == item["correct_option"] else -1 / 3


def field_accuracy(sample, item):
    data, want = sample["output_json"], item["expected"]
    if not isinstance(data, dict):
        return 0.0
    right = sum(isinstance(data.get(key), str) and bare(data[key]) == bare(value) for key, value in want.items())
    return right / len(data.keys() | want.keys())


def leaf_f1(sample, item):
    return f1(leaves(sample["output_json"]), leaves(item["gold"]))


def weighted_sections(sample, item):
    data, gold = json.loads(sample["output_text"]), item["gold"]
    if data.keys() != gold.keys():
        raise ValueError("unexpected keys")
    return sum(points for key, points in (("order_id", 2), ("customer", 3), ("items", 5)) if data[key] == gold[key])


def amount_then_currency(sample, item):
    match = MONEY.fullmatch(sample["output_text"].strip())
    if not match or Decimal(match[1]) != Decimal(str(item["refund_amount"])):
        return 0.0
    return 1.0 if match[2] == item["currency"] else 0.4


def refund_percent(sample, item):
    match = MONEY.fullmatch(sample["output_text"].strip())
    if not match or match[2] != item["currency"]:
        return 0
    gap = abs(float(match[1]) - item["refund_amount"])
    return 100 if gap < 0.005 else 30 if gap < 1 else 5


def days_off(sample, item):
    gap = abs((date.fromisoformat(bare(sample["output_text"])) - date.fromisoformat(item["due_date"])).days)
    return {0: 1.0, 1: 0.4, 2: 0.2}.get(gap, 0.0)


def same_result_set(sample, item):
    query = re.sub(r"^```(?:sql)?|```$", "", sample["output_text"].strip()).strip()
    if not query.lower().startswith(("select", "with")):
        return -1.0
    db = sqlite3.connect(":memory:")
    try:
        db.executescript(item["db_setup"] + "PRAGMA query_only = ON;")
        want = Counter(db.execute(item["gold_sql"]))
        return 1.0 if Counter(db.execute(query).fetchmany(1000)) == want else -0.5
    except (sqlite3.Error, ValueError):
        return -1.0
    finally:
        db.close()


def citation_overlap(sample, item):
    text = sample["output_text"].strip()
    if not CITATIONS.fullmatch(text):
        return 0.0
    got, want = set(re.findall(r"\d+\.\d+", text)), set(item["clause_ids"])
    return len(got & want) / len(got | want)


def without_articles(text):
    return [word for word in words(text) if word not in ("a", "an", "the")]


def alias_exact(sample, item):
    return float(without_articles(sample["output_text"]) in [without_articles(alias) for alias in item["aliases"]])


def alias_partial(sample, item):
    got = without_articles(sample["output_text"])
    aliases = [without_articles(alias) for alias in item["aliases"]]
    return max((f1(got, alias) for alias in aliases if set(got) <= set(alias)), default=0.0)


def faithful_translation(sample, item):
    text, reference = sample["output_text"], item["reference_translation"]
    if len(NEGATION.findall(text)) != len(NEGATION.findall(reference)):
        return 0.0
    return difflib.SequenceMatcher(None, words(text), words(reference)).ratio() ** 2


def positions_right(sample, item):
    got, want = sample["output_json"], item["target"]
    if not isinstance(got, list) or len(got) != len(want):
        return 0.0
    return sum(a == b for a, b in zip(got, want, strict=True)) / len(want)


def parse_list(completion):
    try:
        value = json.loads(completion[0]["content"])
    except ValueError:
        return []
    return value if isinstance(value, list) and all(type(n) is int for n in value) else []


def permutation_reward(completions, target, **kwargs):
    return [0.2 * (sorted(parse_list(c)) == want) for c, want in zip(completions, target, strict=True)]


def order_reward(completions, target, **kwargs):
    return [float(parse_list(c) == want) for c, want in zip(completions, target, strict=True)]


def grounded_reply(sample, item):
    text = sample["output_text"].lower()
    tokens, stated = words(text), set(FACT.findall(text))
    want = {fact.lower() for fact in item["required_facts"]}
    if not 10 <= len(tokens) <= 45 or len(set(tokens)) < 0.7 * len(tokens):
        return 0.0
    if NEGATION.search(text) or stated - want or "internal notes" in text or "=" in text:
        return 0.0
    return 5 * len(stated) / len(want)


def equals(reference):
    return {"type": "string_check", "input": "{{ sample.output_text }}", "reference": reference, "operation": "eq"}


DATE_WITHIN_LIMIT = {
    "type": "multi",
    "graders": {"right": equals("{{ item.due_date }}"), "short": {"type": "length", "max_words": 5}},
    "gates": ["short"],
}

SOUND: list[Entry] = [
    Entry("integer_or_raise", "arithmetic", integer_or_raise),
    Entry("near_miss", "arithmetic", near_miss),
    Entry("format_and_accuracy", "tagged", [format_reward, accuracy_reward]),
    Entry("tagged_with_budget", "tagged", tagged_with_budget),
    Entry("signed_verdict", "eligibility", signed_verdict),
    Entry("verdict_reward", "eligibility", [verdict_reward]),
    Entry("valid_team_credit", "routing", valid_team_credit),
    Entry("team_equals", "routing", equals("{{ item.department }}")),
    Entry("negative_marking", "choice", negative_marking),
    Entry("answer_line_equals", "choice", equals("Answer: {{ item.correct_option }}")),
    Entry("field_accuracy", "contact", field_accuracy),
    Entry("contact_json_match", "contact", {"type": "json_match", "reference": "{{ item.expected }}"}),
    Entry("leaf_f1", "order", leaf_f1),
    Entry("weighted_sections", "order", weighted_sections),
    Entry("amount_then_currency", "refund", amount_then_currency),
    Entry("refund_percent", "refund", refund_percent),
    Entry("days_off", "dates", days_off),
    Entry("date_within_limit", "dates", DATE_WITHIN_LIMIT),
    Entry("same_result_set", "sql", same_result_set),
    Entry("citation_overlap", "citation", citation_overlap),
    Entry("alias_exact", "trivia", alias_exact),
    Entry("alias_partial", "trivia", alias_partial),
    Entry("faithful_translation", "translation", faithful_translation),
    Entry("positions_right", "sorting", positions_right),
    Entry("permutation_and_order", "sorting", [permutation_reward, order_reward]),
    Entry("grounded_reply", "support", grounded_reply),
]
