"""Makes the demo's dataset of parcel bookings from templates. No booking is in two splits, however it is worded."""

import random
from typing import Any, Literal

Split = Literal["training", "validation", "held_out"]

SPLITS = {"held_out": slice(100), "validation": slice(100, 130), "training": slice(130, None)}
INSTRUCTION = 'Copy the city and the number of parcels into JSON: {"city": <name>, "parcels": <number>}'
CITIES = """
    Athens Berlin Boston Bristol Cairo Chicago Dallas Delhi Denver Dublin Houston Lahore Leeds Lisbon Madrid
    Mumbai Oslo Paris Seattle Sydney Tokyo Toronto Vienna Warsaw
"""
TEMPLATES = [
    "Please send {parcels} parcels to {city}.",
    "I have {parcels} boxes going to {city} tomorrow.",
    "Can you ship {parcels} packages to {city}?",
    "Pickup needed: {parcels} parcels, destination {city}.",
    "Our {city} office is waiting for {parcels} boxes.",
    "Book a courier to {city} for {parcels} packages, thanks.",
]


def rows(split: Split, count: int) -> list[dict[str, Any]]:
    """Return `count` different rows of the split. Every call returns the same rows."""
    bookings = [{"city": city, "parcels": parcels} for city in CITIES.split() for parcels in range(2, 20)]
    random.Random(0).shuffle(bookings)
    wordings = [(template, booking) for booking in bookings[SPLITS[split]] for template in TEMPLATES]
    return [
        {
            "messages": [{"role": "user", "content": f"{template.format(**booking)}\n\n{INSTRUCTION}"}],
            "booking": booking,
        }
        for template, booking in random.Random(split).sample(wordings, count)
    ]
