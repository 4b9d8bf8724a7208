"""Makes parcel-booking messages from templates. No city is in more than one split."""

import random
from typing import Any, Literal

Split = Literal["training", "validation", "held_out"]

INSTRUCTION = 'Extract the booking. Reply with only JSON, like {"city": "Rome", "parcels": 1}.'
CITIES: dict[Split, str] = {
    "training": "Leeds Lyon Porto Lahore Osaka Denver Nairobi Munich Naples Seville Austin Perth Cairo Lima "
    "Dublin Boston Mumbai Zurich Ottawa Bristol Hamburg Manila Warsaw Dallas Antwerp Bergen Cordoba Dresden "
    "Eindhoven Fresno Gdansk Hobart Izmir Jaipur Kigali Ljubljana Malmo Nantes Quito Rotterdam Tallinn Utrecht",
    "validation": "Oslo Madrid Karachi Seattle Geneva Lagos Prague Sydney",
    "held_out": "Lisbon Glasgow Toronto Vienna Delhi Chicago Milan Athens Houston Brussels Jakarta Helsinki",
}
TEMPLATES = [
    "Please send {parcels} parcels to {city}.",
    "I have {parcels} boxes going to {city} tomorrow.",
    "Can you ship {parcels} packages to {city}?",
    "Pickup needed: {parcels} parcels, destination {city}.",
    "Our {city} office is waiting for {parcels} boxes.",
    "Book a courier to {city} for {parcels} packages, thanks.",
]


def rows(split: Split, count: int) -> list[dict[str, Any]]:
    """`count` different rows, the same on every call."""
    bookings = [
        (template, {"city": city, "parcels": parcels})
        for template in TEMPLATES
        for city in CITIES[split].split()
        for parcels in range(2, 20)
    ]
    return [
        {
            "messages": [{"role": "user", "content": f"{template.format(**booking)}\n\n{INSTRUCTION}"}],
            "booking": booking,
        }
        for template, booking in random.Random(split).sample(bookings, count)
    ]
