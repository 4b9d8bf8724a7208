"""A shop's order desk. Each episode has its own database, which holds the row's order among others."""

import random
import re
import sqlite3

CITIES = [
    "Oslo",
    "Lima",
    "Cairo",
    "Dublin",
    "Lahore",
    "Madrid",
    "Denver",
    "Osaka",
    "Nairobi",
    "Prague",
    "Quito",
    "Perth",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
CARRIERS = ["Falcon", "Swift", "Atlas", "Comet", "Harbor", "Summit"]
VALUES = {"city": CITIES, "arrives": DAYS, "carrier": CARRIERS}

database = sqlite3.connect(":memory:")
looked_up = set()


def reset(item):
    database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, city, arrives, carrier)")
    others = [(n, *map(random.choice, VALUES.values())) for n in random.sample(range(1000, 10_000), 50)]
    own = (item["order"], *(item[name] for name in VALUES))
    database.executemany("INSERT OR REPLACE INTO orders VALUES (?, ?, ?, ?)", [*others, own])


def find_order(order_id: int) -> dict:
    """Look an order up by its number."""
    found = database.execute("SELECT city, arrives, carrier FROM orders WHERE id = ?", [order_id]).fetchone()
    if not found:
        raise LookupError("there is no such order")
    looked_up.add(order_id)
    return dict(zip(VALUES, found, strict=True))


def reward(sample, item):
    """Nothing without the lookup, so guessing never pays. Naming any other value spoils the answer."""
    if item["order"] not in looked_up:
        return 0
    named = set(re.findall(r"\w+", sample["output_text"])) & {*CITIES, *DAYS, *CARRIERS}
    return 1 if named == {item[item["asks"]]} and sample["choices"][0]["finish_reason"] == "stop" else 0.25
