"""An estimate with `check` finds, before any job exists, what would fail the job."""

import json
import time

import pytest
from typer.testing import CliRunner

from tests.support import desk, tasks, tiny
from tunery import APIError, Task
from tunery.cli.main import app
from tunery.trainer_jobs.jobs import checks

pytestmark = pytest.mark.services

SHORT = {"type": "length", "max_words": 1}
BROKEN = "def grade(sample, item):\n    return item['missing']\n"
FAULTS = [
    ("grader", tasks.python("import no_such_module"), "No module named 'no_such_module'"),
    ("grader", tasks.python(BROKEN), "failed on every answer that was tried. On line 1:"),
    ("grader", {"type": "score_model", "model": "nobody", "input": [{"role": "user", "content": "?"}]}, "nobody"),
    ("evaluation_grader", tasks.python("def grade("), "syntax error"),
    ("evaluation_grader", tasks.python(BROKEN), "KeyError"),
    ("environment", {"type": "openenv", "endpoint": "nowhere", "text_action": "say"}, "No endpoint has the name"),
    ("response_format", {"type": "string", "pattern": "(?<=a)b"}, "cannot be enforced"),
]


def check(tenant, **arguments):
    return tenant.sdk.jobs.estimate(**{"model": tasks.MODEL, "check": True, **tasks.QUICK, **arguments})


@pytest.mark.parametrize(("field", "value", "message"), FAULTS)
def test_a_fault_names_its_task_and_its_field(tenant, field, value, message):
    faulty = Task("b", **{"data": tasks.rows(2), "validation": tasks.rows(1), "grader": SHORT, field: value})
    with pytest.raises(APIError) as raised:
        check(tenant, tasks=[Task("a", data=tasks.rows(2), grader=SHORT), faulty])
    assert (raised.value.param, message in str(raised.value)) == (f"tasks.b.{field}", True), raised.value
    assert tenant.sdk.jobs.list() == []


def test_a_late_row_that_lacks_a_graders_field_is_named(tenant):
    grader = {"type": "json_match", "reference": "{{ item.answer }}"}
    with pytest.raises(APIError, match=r"training_file, line 2101: the grader's .*item\.answer"):
        check(tenant, data=[*tasks.rows(2100, answer="{}"), *tasks.rows(1)], grader=grader)


def test_a_grader_that_can_only_read_answers_of_one_form_passes(tenant):
    source = "import json\ndef grade(sample, item):\n    return json.loads(sample['output_text'])['n'] == 1\n"
    assert check(tenant, data=tasks.rows(2, answer='{"n": 1}'), grader=tasks.python(source)).steps == 1


def test_a_grader_that_reads_a_schemas_fields_passes(tenant):
    source = "def grade(sample, item):\n    return len(sample['output_json']['a']['b'])\n"
    inner = {"type": "object", "properties": {"b": {"type": "string"}}, "required": ["b"]}
    schema = {"type": "object", "properties": {"a": inner}, "required": ["a"]}
    assert check(tenant, data=tasks.rows(2), grader=tasks.python(source), response_format=schema).steps == 1


def test_no_judge_and_no_service_is_called(tenant, outside):
    outside.answer = lambda body: (503, {})
    judge = {"type": "score_model", "endpoint": "outside", "model": "m", "input": [{"role": "user", "content": "?"}]}
    for grader in (judge, {"type": "http", "endpoint": "outside"}):
        assert check(tenant, data=tasks.rows(2), grader=grader).steps == 1
    assert outside.requests == []


@pytest.mark.long
@pytest.mark.parametrize("source", ["time.sleep(60)", "def grade(sample, item):\n    time.sleep(60)"])
def test_a_slow_grader_passes_when_the_checks_time_is_up(tenant, source):
    started = time.monotonic()
    grader = tasks.python(f"import time\n{source}")
    assert check(tenant, data=tasks.rows(2), grader=grader, grader_timeout_seconds=100).steps == 1
    assert time.monotonic() - started < checks.MAX_SECONDS + 10


def test_a_certain_fault_comes_before_a_grader_that_fails_on_made_up_answers(tenant):
    sources = {"a": BROKEN, "b": "import no_such_module"}
    listed = [Task(name, data=tasks.rows(2), grader=tasks.python(source)) for name, source in sources.items()]
    with pytest.raises(APIError, match="no_such_module"):
        check(tenant, tasks=listed)


def test_without_a_check_an_error_names_the_part_at_fault(tenant):
    file = tenant.sdk.files.upload(tasks.rows(2)).id
    body = tasks.job_body(file, "def grade(")
    audit = {"file": file, "grader": tasks.python("def grade(")}
    for path, sent in {"fine_tuning/jobs": body, "fine_tuning/estimates": body, "graders/audit": audit}.items():
        assert tenant.http.post(f"/v1/{path}", json=sent).json()["error"]["param"] == "grader.source"


def test_an_environment_that_fails_is_blamed_rather_than_its_grader(server, tenant, tiny_entry):
    changes = {"id": "test/checked", "chat_template": tiny.TOOL_TEMPLATE, "context_length": 1024}
    server.add_untried(tiny_entry.model_copy(update=changes))
    assert check(tenant, model="test/checked", data=[desk.ITEM], environment=desk.python()).steps == 1
    with pytest.raises(APIError, match=r"(?s)training_file, line 1: .*KeyError"):
        check(tenant, model="test/checked", data=tasks.rows(1), environment=desk.python())
    failing = desk.python(BROKEN.replace("grade", "reward"))
    with pytest.raises(APIError, match="KeyError") as raised:
        check(tenant, model="test/checked", data=[desk.ITEM], environment=failing)
    assert raised.value.param == "environment"


def test_the_cli_checks_only_when_asked_and_prints_a_jobs_request(server, tenant, tmp_path):
    def run(*words):
        variables = {"TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key}
        return CliRunner().invoke(app, ["jobs", *map(str, words)], env=variables)

    (rows := tmp_path / "rows.csv").write_text("prompt\nHello\n")
    (grader := tmp_path / "grader.py").write_text(BROKEN)
    estimate = ["estimate", "--model", tasks.MODEL, "--data", rows, "--grader", grader]
    assert run(*estimate).exit_code == 0
    checked = run(*estimate, "--check")
    assert "failed on every answer" in f"{checked.output}{checked.exception}"
    printed = json.loads(run("request", tasks.start(tenant).id).stdout)
    assert (printed["seed"], printed["method"]["reinforcement"]["hyperparameters"]) == (1, tasks.QUICK)
