"""A program that was written against a release keeps working."""

import pytest

from tests.support import surface


def test_nothing_pinned_has_broken_and_all_that_is_new_is_pinned():
    pinned, current = surface.pinned(), surface.current()
    assert surface.breaks(pinned, current) == []
    assert pinned == current, "run: make generate"


@pytest.mark.parametrize(
    ("name", "change", "breaks"),
    [
        ("tunery jobs create | --model", None, True),
        ("client.jobs.wait | job", {"position": 1}, True),
        ("client.graders.audit | max_completion_tokens", {"default": "64"}, True),
        ("ChatRequest | stream", {"default": True}, True),
        ("tunery jobs create | --suffix", {"takes": ["a"]}, True),
        ("JobRequest | suffix", {"required": True}, True),
        ("JobRequest | suffix", {"maxLength": 10}, True),
        ("JobRequest | suffix", {"maxLength": 100, "takes": ["integer", "null", "string"]}, False),
        ("JobRequest | suffix", {"pattern": "a"}, True),
        ("JobRequest | colour", {"required": True}, True),
        ("JobRequest | colour", {}, False),
        ("KeyRequest | scope", {"takes": ["'full'"]}, True),
        ("Job | step", {"gives": ["integer", "null"]}, True),
    ],
)
def test_a_break_is_told_from_an_addition(name, change, breaks):
    old, new = surface.pinned(), surface.pinned()
    if change is None:
        del new[name]
    else:
        new[name] = new.get(name, {}) | change
    assert bool(surface.breaks(old, new)) == breaks
