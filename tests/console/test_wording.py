"""The console rewords the server's messages, so that none sends its user to a command or a route."""

import re

import pytest

from tests.advice.test_names import SOURCE, sentences_in
from tunery.accounts.callers import Allowance, Cap
from tunery.billing.caps import allowance_error
from tunery.schemas.storage import StorageLine
from tunery.storage.quotas import Standing

pytestmark = pytest.mark.services

COMMAND = re.compile(r"(?<![\w./-])tunery [a-z-]|(?<![\w-])--[a-z]{3}|(GET|POST|DELETE) /v1")
# The packages and modules whose messages a tenant can meet in the console.
SHOWN = ["accounts", "datasets", "evaluations", "files", "graders", "grading", "runner", "serving", "storage"]
SHOWN += ["trainer_jobs", "billing/caps.py", "billing/stripe/setup.py", "billing/stripe/subscriptions.py"]
# These answer calls that the console never makes, or are programs that the server runs.
NOT_SHOWN = {
    "runner/doctor_check.py",
    "serving/gateway/service.py",
    "trainer_jobs/checkpoints/model_deletion.py",
    "trainer_jobs/trainers/service.py",
    "trainer_jobs/trainers/steps.py",
}


@pytest.fixture
def reword(console):
    console.page.goto(f"{console.url}/console")
    script = (
        "async (all) => import('/console/lib/wording.js').then(({plainWords}) => all.map((one) => plainWords(one)))"
    )
    return lambda *messages: console.page.evaluate(script, messages)


def messages_in_source():
    """Yield the messages that are written whole. A bare command is part of one that `built_messages` yields."""
    for path in SOURCE.rglob("*.py"):
        name = str(path.relative_to(SOURCE))
        if name.startswith(tuple(SHOWN)) and name not in NOT_SHOWN:
            yield from (
                text for text in sentences_in(path) if not text.startswith(("tunery ", "--")) and "\n" not in text
            )


def built_messages():
    for key_id in ("", "key-1"):
        yield allowance_error(Allowance((Cap(key_id, 1),)), {key_id: 1}).message
    for kind in ("files", "traffic"):
        yield Standing(1, [StorageLine(kind=kind, bytes=1, objects=1)]).full_message
    yield Standing(10, [StorageLine(kind="files", bytes=1, objects=10**6)]).refusal(1, adds_object=True).message


def test_no_message_names_a_command_or_a_route(reword):
    advice = [text for text in [*messages_in_source(), *built_messages()] if COMMAND.search(text)]
    assert len(advice) > 15
    assert not (left := [text for text in reword(*advice) if COMMAND.search(text)]), "\n".join(left)


def test_a_parameter_gets_its_label_and_the_users_own_text_is_left_alone(reword):
    own = ["""It has "group_size" and 'batch_size'.""", "max_steps = item.batch_size", "see batch_size.csv"]
    assert reword(*own) == own
    assert reword("It is paused by the alarm same_answer.") == ["It is paused by the alarm “same answer”."]
    assert reword("Lower group_size or kl_coef.", "Input should be greater than or equal to 2") == [
        "Lower “Answers per prompt” or kl_coef.",
        "must be at least 2",
    ]
