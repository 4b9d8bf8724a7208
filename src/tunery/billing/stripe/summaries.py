"""What Stripe's meters have counted. They lag behind what was sent."""

from collections import Counter
from collections.abc import Iterable

import stripe

from tunery.core.settings import HOUR

# After this long, what the summaries lack is taken never to have arrived.
SETTLE_SECONDS = 6 * HOUR
_SUMS_TRIED = 2**13  # enough for an hour's usual twelve batches


def hour_of(timestamp: int) -> int:
    return timestamp // HOUR * HOUR


def total(client: stripe.StripeClient, meter_id: str, customer_id: str, start: int, end: int) -> int:
    found = client.v1.billing.meters.event_summaries.list(
        meter_id, {"customer": customer_id, "start_time": start, "end_time": end}
    )
    return sum(round(each.aggregated_value) for each in found.auto_paging_iter())


def by_hour(client: stripe.StripeClient, meter_id: str, customer_id: str, start: int, end: int) -> Counter[int]:
    found = client.v1.billing.meters.event_summaries.list(
        meter_id,
        {"customer": customer_id, "start_time": start, "end_time": end, "value_grouping_window": "hour", "limit": 100},
    )
    return Counter({each.start_time: round(each.aggregated_value) for each in found.auto_paging_iter()})


def may_lack(gap: int, amount: int, others: Iterable[int]) -> bool:
    """Whether a total that is `gap` short may lack this event. It does not if only the others add up to the gap."""
    sums = {0}
    for other in others:
        if len(sums) < _SUMS_TRIED:
            sums |= {each + other for each in sums if each + other <= gap}
    return gap - amount in sums or (gap >= amount and gap not in sums)
