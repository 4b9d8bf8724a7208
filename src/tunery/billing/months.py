"""Billing months. A month is a string such as "2026-03", and is always in UTC."""

import calendar
import time


def month_of(seconds: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(seconds))


def this_month() -> str:
    return month_of(time.time())


def bounds(month: str) -> tuple[int, int]:
    """Return the Unix times at which the month and the next month begin."""
    year, number = map(int, month.split("-"))
    start = calendar.timegm((year, number, 1, 0, 0, 0))
    end = calendar.timegm((year + number // 12, number % 12 + 1, 1, 0, 0, 0))
    return start, end
