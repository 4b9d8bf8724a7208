"""Months, which are written as in 2026-03, and are always those of UTC."""

import calendar
import time


def month_of(seconds: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(seconds))


def this_month() -> str:
    return month_of(time.time())


def bounds(month: str) -> tuple[int, int]:
    """Its first second, and the next month's."""
    year, number = map(int, month.split("-"))
    return calendar.timegm((year, number, 1, 0, 0, 0)), calendar.timegm(
        (year + number // 12, number % 12 + 1, 1, 0, 0, 0)
    )
