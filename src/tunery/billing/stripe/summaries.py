"""Reads the totals that Stripe's meters have counted, which Stripe calls summaries. They lag behind what was sent."""

from collections import Counter
from collections.abc import Iterable

import stripe

from tunery.core.settings import HOUR

# An event that the summaries still lack after this long is taken never to have arrived.
SETTLE_SECONDS = 6 * HOUR
_MAX_SUBSET_SUMS = 2**13  # enough for an hour's usual twelve batches


def hour_of(timestamp: int) -> int:
    return timestamp // HOUR * HOUR


def total(client: stripe.StripeClient, meter_id: str, customer_id: str, start: int, end: int) -> int:
    summaries = client.v1.billing.meters.event_summaries.list(
        meter_id, {"customer": customer_id, "start_time": start, "end_time": end}
    )
    return sum(round(summary.aggregated_value) for summary in summaries.auto_paging_iter())


def by_hour(client: stripe.StripeClient, meter_id: str, customer_id: str, start: int, end: int) -> Counter[int]:
    summaries = client.v1.billing.meters.event_summaries.list(
        meter_id,
        {"customer": customer_id, "start_time": start, "end_time": end, "value_grouping_window": "hour", "limit": 100},
    )
    return Counter({summary.start_time: round(summary.aggregated_value) for summary in summaries.auto_paging_iter()})


def may_lack(gap: int, amount: int, others: Iterable[int]) -> bool:
    """Return whether a total that is `gap` too low may be missing the event of size `amount`.

    `others` are the sizes of the total's other events. The event may be missing if it adds up to the gap together with
    some of the others, or if it fits in the gap and no subset of the others adds up to the gap.
    """
    subset_sums = {0}
    for other in others:
        if len(subset_sums) < _MAX_SUBSET_SUMS:
            subset_sums |= {subtotal + other for subtotal in subset_sums if subtotal + other <= gap}
    return gap - amount in subset_sums or (gap >= amount and gap not in subset_sums)
