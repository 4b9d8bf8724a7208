"""Files through the CLI, the SDK and the API: their options, and their previews."""

import gzip
import json

import pytest

from tests.support import tasks
from tests.support.reading import choices, user, workbook
from tunery import APIError
from tunery.schemas.estimates import MAX_VALIDATION_ROWS


def test_a_preview_follows_its_own_advice(tunery, tenant, tmp_path):
    (tmp_path / "cases.csv.gz").write_bytes(gzip.compress(b"Prompt,Context,Refund\nWhy?,Rain,5\nTotal,,5\n"))
    with pytest.raises(APIError, match=r"line 2: context: .* is --columns 'X=Y'") as refused:
        tenant.sdk.files.preview(tmp_path / "cases.csv.gz")
    template = choices(str(refused.value))[0]["template"]
    options = ["--columns", f"template={template}", "--columns", "suspect_rows=skip"]
    shown = tunery("files", "preview", "cases.csv.gz", *options).stdout
    assert " ".join(shown.split()) == "Line 2 user Why? Rain item.prompt Why? item.context Rain item.refund 5"
    assert tenant.sdk.files.list() == []


def test_an_upload_keeps_its_options(tunery, tenant, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"a": "Add.", "b": "2 3", "c": 5, "system": "SAP", "image": "a.png"}')
    options = ["--prompt-template", "{{a}}\n{{b}}", "--assistant-column", "c", "--columns", "ignore=system"]
    options += ["--columns", "ignore=image"]
    file_id = json.loads(tunery("files", "upload", "rows.jsonl", "--json", *options).stdout)["id"]
    (row,) = tenant.sdk.files.preview(file_id)
    assert (row.item["messages"], row.item["reference"]) == ([user("Add.\n2 3")], "5")


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ({"template": "{a}"}, "in double braces", {"template": "{{a}}"}),
        ({"template": "{% if a %}{{a}}{% endif %}"}, "Put the text in a column", {"template": "{{a}}"}),
        ({"template": "{{a}}", "user": "b"}, "Give only one of them", {"user": "a"}),
        ({"templat": "{{a}}"}, "did you mean template", {"template": "{{a}}", "ignore": ["b", "c"]}),
        ({"user": "a", "suspect_rows": "drop"}, "'skip' or 'keep'", {"user": "a", "suspect_rows": "skip"}),
    ],
)
def test_a_wrong_option_is_refused_at_upload(tenant, wrong, advice, right):
    with pytest.raises(APIError, match=advice):
        tenant.sdk.files.upload([{"a": "Hi"}], columns=wrong)
    assert tenant.sdk.files.preview([{"a": "Hi"}], columns=right)[0].item["messages"] == [user("Hi")]


def test_the_api_adds_up_the_columns_to_ignore(tenant):
    form = {"purpose": "fine-tune", "columns[ignore]": ["context", "image"]}
    file = tenant.http.post("/v1/files", data=form, files={"file": ("a.csv", "prompt\na\n")}).json()
    assert file["columns"]["ignore"] == "context,image"


def test_an_empty_file_is_refused_with_a_row_that_works(tenant):
    with pytest.raises(APIError, match="The file is empty") as refused:
        tenant.sdk.files.upload([])
    assert tenant.sdk.files.preview([json.loads(refused.value.message.partition("such as ")[2])])


@pytest.mark.services
def test_a_job_trains_on_a_workbook_and_on_sharegpt(tunery, tenant, tmp_path):
    sheet = [["Cases"], ["Topic", "Question"], ["Ayr", "Why?"], ["Ely", "When?"]]
    (tmp_path / "cases.xlsx").write_bytes(workbook(Train=sheet, Test=sheet[:3]))
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    (tmp_path / "any.py").write_text(tasks.LETTERS)
    (tmp_path / "same.py").write_text("def grade(sample, item):\n    return float(item['reference'] == 'Hello')\n")
    cases = "cases data=cases.xlsx grader=any.py prompt_template='{{topic}}: {{question}}' columns=sheet=Train"
    job = ["--model", tasks.MODEL, "--task", cases, "--task", "chats data=chats.json grader=same.py"]
    tunery("jobs", "create", *job, "--set", "max_steps=1", "--set", "batch_size=4", "--set", "max_completion_tokens=4")
    (finished,) = tenant.sdk.jobs.list()
    rollouts = tenant.sdk.jobs.rollouts(finished)
    assert {each.item["messages"][-1]["content"] for each in rollouts} == {"Ayr: Why?", "Ely: When?", "Hi"}
    assert {each.score for each in rollouts if each.task == "chats"} == {1}


def test_a_check_reads_past_the_preview_and_keeps_nothing(tunery, tenant, tmp_path):
    good = "prompt,city\n" + "Where?,Oslo\n" * 15
    (tmp_path / "cases.csv").write_text(f"{good}Where, then?,Oslo\n")
    assert len(tenant.sdk.files.preview(tmp_path / "cases.csv")) == 5
    with pytest.raises(APIError, match=r"line 17: has 3 cell\(s\)"):
        tenant.sdk.files.check(tmp_path / "cases.csv")
    (tmp_path / "cases.csv").write_text(good)
    assert tunery("files", "check", "cases.csv").stdout.split() == ["Rows:", "15"]
    with pytest.raises(APIError, match="line 2: "):
        tenant.sdk.files.check(tmp_path / "cases.csv", supervised=True)
    assert tenant.sdk.files.list() == []


def test_a_check_applies_the_limit_of_a_validation_file(tenant):
    file = tenant.sdk.files.upload([{"prompt": "a"}] * (MAX_VALIDATION_ROWS + 1))
    assert tenant.sdk.files.check(file).rows == MAX_VALIDATION_ROWS + 1
    with pytest.raises(APIError, match=f"at most {MAX_VALIDATION_ROWS:,} rows"):
        tenant.sdk.files.check(file, validation=True)


def test_an_uploaded_files_columns_are_listed_and_changed(tunery, tenant, tmp_path):
    (tmp_path / "cases.json").write_text('[{"ask": "Where?", "city": "Oslo"}]')
    file_id = tenant.sdk.files.upload(tmp_path / "cases.json").id
    assert "ask, city" in tunery("files", "columns", file_id).stdout
    tunery("files", "update", file_id, "--user-column", "ask")
    assert tunery("files", "preview", file_id).stdout.split()[:4] == ["Row", "1", "user", "Where?"]
    assert "Nothing uses this file" in tunery("files", "uses", file_id).stdout
    assert tenant.sdk.files.update(file_id, columns=None).columns is None
    assert len(tenant.sdk.files.list()) == 1
