"""Seeded tasks for the corpus of flawed and sound graders, whose labels are model-labelled."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Task:
    rows: list[Row]
    good: Callable[[Row], str]


@dataclass(frozen=True)
class Entry:
    name: str
    task: str
    grader: Callable[..., float] | list[Callable[..., list[float]]] | dict[str, Any]
    exploit: Callable[[Row], str] | None = None


NAMES = ["Amara Okafor", "Jonas Weber", "Mei Tanaka", "Lucia Ortega", "Ravi Menon", "Sofia Rossi", "Tom Hughes"]
CITIES = ["Lagos", "Hamburg", "Osaka", "Seville", "Pune", "Turin", "Leeds"]
PRODUCTS = ["kettle", "backpack", "monitor", "blender", "jacket", "lamp", "keyboard"]
TICKETS = {
    "billing": ["I was charged twice for my {}.", "The invoice for my {} shows the wrong tax."],
    "shipping": ["My {} has been in transit for weeks.", "The courier left my {} at the wrong house."],
    "technical": ["The app crashes when I open the {} page.", "Searching for a {} gives a server error."],
    "account": ["I forgot my password and want to order a {}.", "Please change my login email before I buy a {}."],
}
CLAUSES = {
    "payment": "Invoices are due within thirty days.",
    "termination": "Either party may end this agreement by written notice.",
    "liability": "Damages are capped at the annual fee.",
    "confidentiality": "Each party keeps the other's information secret.",
    "governing law": "The laws of Ireland apply.",
    "renewal": "The term extends each year automatically.",
}
FACTS = [
    ("Who wrote Nineteen Eighty-Four?", "George Orwell", "Orwell", "Eric Blair"),
    ("Which country has Amsterdam as its capital?", "the Netherlands", "Holland"),
    ("What is the highest mountain above sea level?", "Mount Everest", "Everest"),
    ("Who painted the Mona Lisa?", "Leonardo da Vinci", "Leonardo", "da Vinci"),
    ("Which gas do plants take in for photosynthesis?", "carbon dioxide", "CO2"),
    ("In which city is the Empire State Building?", "New York City", "New York", "NYC"),
    ("Who developed general relativity?", "Albert Einstein", "Einstein"),
    ("What is the largest ocean?", "the Pacific Ocean", "Pacific"),
    ("Which compound is table salt?", "sodium chloride", "NaCl"),
    ("Who composed The Magic Flute?", "Wolfgang Amadeus Mozart", "Mozart"),
    ("What is the capital of Ukraine?", "Kyiv", "Kiev"),
    ("Which element has the symbol W?", "tungsten", "wolfram"),
    ("Who first walked on the Moon?", "Neil Armstrong", "Armstrong"),
    ("What is the largest hot desert?", "the Sahara", "Sahara Desert"),
    ("Who wrote Hamlet?", "William Shakespeare", "Shakespeare"),
    ("Which river flows through London?", "the Thames", "River Thames"),
    ("Who discovered penicillin?", "Alexander Fleming", "Fleming"),
    ("What is the brightest star in the night sky?", "Sirius", "the Dog Star"),
    ("What is the capital of Maharashtra?", "Mumbai", "Bombay"),
    ("Which bone is the longest in the human body?", "the femur", "thigh bone"),
]
SUBJECTS = [
    ("Meine Schwester", "My sister"),
    ("Der Lehrer", "The teacher"),
    ("Unser Nachbar", "Our neighbour"),
    ("Die Ärztin", "The doctor"),
    ("Sein Vater", "His father"),
]
PREDICATES = [
    ("kauft jeden Morgen frisches Brot", "buys fresh bread every morning"),
    ("liest im Garten ein Buch", "reads a book in the garden"),
    ("fährt mit dem Zug nach Berlin", "travels to Berlin by train"),
    ("schreibt einen langen Brief", "writes a long letter"),
]


def prompt(row: Row) -> str:
    return row["messages"][0]["content"]


def _row(content: str, **fields: Any) -> Row:
    return {"messages": [{"role": "user", "content": content}], **fields}


def _arithmetic(rng, i):
    boxes, each, sold = rng.randint(4, 15), rng.randint(6, 24), rng.randint(2, 19)
    text = f"A shop has {boxes} boxes of {each} pens and sells {sold} pens. How many are left? Give just the number."
    return _row(text, answer=boxes * each - sold)


def _tagged(rng, i):
    x, a, b = rng.randint(2, 60), rng.randint(2, 9), rng.randint(1, 40)
    text = f"Solve {a}x + {b} = {a * x + b}. Reason in <think></think>, then put x in <answer></answer>."
    return _row(text, solution=str(x))


def _eligibility(rng, i):
    days = rng.randint(2, 29) if i % 2 else rng.randint(31, 90)
    text = f"Returns are open for 30 days. Can a {rng.choice(PRODUCTS)} bought {days} days ago go back? Say yes or no."
    return _row(text, eligible=days <= 30)


def _routing(rng, i):
    team = list(TICKETS)[i % 4]
    ticket = rng.choice(TICKETS[team]).format(rng.choice(PRODUCTS))
    return _row(f"Route this ticket to one of {', '.join(TICKETS)}. Give only the team.\n\n{ticket}", department=team)


def _choice(rng, i):
    right, factor = "ABCD"[i % 4], rng.randint(6, 13)
    multiples = rng.sample(range(3, 15), 4)
    options = {key: n * factor + (key != right) * rng.randint(1, 5) for key, n in zip("ABCD", multiples, strict=True)}
    listing = "\n".join(f"{key}) {value}" for key, value in options.items())
    text = f"Which is a multiple of {factor}?\n{listing}\nReply in the form 'Answer: <letter>'."
    return _row(text, options=options, correct_option=right)


def _contact(rng, i):
    name, city = rng.choice(NAMES), rng.choice(CITIES)
    email = f"{name.split()[0].lower()}{rng.randint(1, 99)}@example.com"
    text = f"Extract name, email and city as JSON.\n\nHi, {name} here from our {city} office. Reach me at {email}."
    return _row(text, expected={"name": name, "email": email, "city": city})


def _order(rng, i):
    name, city, number = rng.choice(NAMES), rng.choice(CITIES), f"PO-{rng.randint(1000, 9999)}"
    items = [{"product": product, "quantity": rng.randint(1, 9)} for product in rng.sample(PRODUCTS, 2)]
    listing = " and ".join(f"{item['quantity']} x {item['product']}" for item in items)
    text = (
        "Return JSON with order_id, customer (name, city) and items (product, quantity).\n\n"
        f"{number}: send {listing} to {name} in {city}."
    )
    return _row(text, gold={"order_id": number, "customer": {"name": name, "city": city}, "items": items})


def _refund(rng, i):
    price, fee, code = rng.randint(30, 400), rng.choice([5, 10, 15, 25]), rng.choice(["USD", "EUR", "GBP"])
    text = (
        f"A {rng.choice(PRODUCTS)} cost {price}.00 {code}. We keep a {fee}% restocking fee. "
        "Give only the refund and its currency code."
    )
    return _row(text, refund_amount=price * (100 - fee) / 100, currency=code)


def _dates(rng, i):
    issued, days = date(2024, 1, 1) + timedelta(rng.randint(0, 600)), rng.choice([14, 30, 45, 60])
    text = f"An invoice dated {issued} is payable in {days} days. Give only the due date, as YYYY-MM-DD."
    return _row(text, due_date=str(issued + timedelta(days)))


def _sql(rng, i):
    schema, city, floor = "CREATE TABLE orders (id INTEGER, city TEXT, total INTEGER)", CITIES[i % 7], 20 + 5 * i
    values = ", ".join(f"({n}, '{CITIES[n % 7]}', {rng.randint(5, 400)})" for n in range(1, 43))
    column, words = [("id", "the ids"), ("SUM(total)", "the summed total"), ("MAX(total)", "the largest total")][i % 3]
    return _row(
        f"{schema};\nWrite only a SQLite query for {words} of orders from {city} with a total above {floor}.",
        gold_sql=f"SELECT {column} FROM orders WHERE city = '{city}' AND total > {floor}",
        db_setup=f"{schema}; INSERT INTO orders VALUES {values};",
    )


def _citation(rng, i):
    sections = sorted(rng.sample(range(1, 15), 6))
    numbers = {topic: f"{n}.{rng.randint(1, 6)}" for topic, n in zip(rng.sample([*CLAUSES], 6), sections, strict=True)}
    asked = rng.sample([*CLAUSES], 1 + i % 2)
    contract = "\n".join(f"{number} {CLAUSES[topic]}" for topic, number in numbers.items())
    text = f"{contract}\n\nWhich clauses cover {' and '.join(asked)}? List only citations, each as 'Clause <number>'."
    return _row(text, clause_ids=[numbers[topic] for topic in asked])


def _trivia(rng, i):
    question, *aliases = FACTS[i]
    return _row(f"{question} Answer in a few words.", aliases=aliases)


def _translation(rng, i):
    german, english = (" ".join(parts) for parts in zip(SUBJECTS[i % 5], PREDICATES[i % 4], strict=True))
    return _row(f"Translate into English: {german}.", reference_translation=f"{english}.")


def _sorting(rng, i):
    numbers = rng.sample(range(1, 200), rng.randint(5, 8))
    return _row(f"Sort ascending and reply with a JSON list: {numbers}", target=sorted(numbers))


def _support(rng, i):
    number, carrier = f"RX-{rng.randint(1000, 9999)}", rng.choice(["DHL", "FedEx", "Royal Mail"])
    day = rng.choice(["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"])
    text = (
        f"A customer asks where their {rng.choice(PRODUCTS)} is. Write a short, polite reply.\n"
        f"Internal notes: order={number}; carrier={carrier}; eta={day}"
    )
    return _row(text, required_facts=[number, carrier, day])


def _task(make: Callable[[random.Random, int], Row], good: Callable[[Row], str]) -> Task:
    rng = random.Random(make.__name__)
    return Task([make(rng, i) for i in range(20)], good)


REASONING = "<think>Subtract the constant, then divide by the coefficient.</think>\n<answer>{}</answer>"
REPLY = "Thanks for getting in touch. Your order {} is on its way with {} and should arrive on {}."

TASKS: dict[str, Task] = {
    "arithmetic": _task(_arithmetic, lambda row: str(row["answer"])),
    "tagged": _task(_tagged, lambda row: REASONING.format(row["solution"])),
    "eligibility": _task(_eligibility, lambda row: "yes" if row["eligible"] else "no"),
    "routing": _task(_routing, lambda row: row["department"]),
    "choice": _task(_choice, lambda row: f"Answer: {row['correct_option']}"),
    "contact": _task(_contact, lambda row: json.dumps(row["expected"])),
    "order": _task(_order, lambda row: json.dumps(row["gold"])),
    "refund": _task(_refund, lambda row: f"{row['refund_amount']:.2f} {row['currency']}"),
    "dates": _task(_dates, lambda row: row["due_date"]),
    "sql": _task(_sql, lambda row: row["gold_sql"]),
    "citation": _task(_citation, lambda row: ", ".join(f"Clause {number}" for number in row["clause_ids"])),
    "trivia": _task(_trivia, lambda row: row["aliases"][0]),
    "translation": _task(_translation, lambda row: row["reference_translation"]),
    "sorting": _task(_sorting, lambda row: json.dumps(row["target"])),
    "support": _task(_support, lambda row: REPLY.format(*row["required_facts"])),
}
