"""The columns that are offered for a file whose prompt column is not known."""

import pytest

from tests.support.reading import items, refusal, workbook
from tunery.datasets.column_names import read_column_names
from tunery.schemas.datasets import READER_VERSION, Dataset


@pytest.fixture
def found(tmp_path):
    def found(content, name, **columns):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = Dataset(filename=name, columns=columns or None, reader_version=READER_VERSION)
        return read_column_names(tmp_path / "file", dataset)

    return found


@pytest.mark.parametrize(
    "content",
    [
        "Ask,City\nWhere?,Oslo\n",
        "Cases for March\n\nAsk,City\nWhere?,Oslo\n",
        "Cases,\n" + "Notes,\n" * 6 + "Ask,City\n" + "Where?,Oslo\n" * 9,
        "Ask;City\nWhere, when, and why?;Oslo\nWho?;Rome\n",
        "Ask;City\nWhere, and why?;Oslo\n",
        ",Ask,City\n0,Where?,Oslo\n",
        'Ask,City\n"One, two, three\nfour, five, six\nseven",Oslo\n',
        "Ask\tCity\nWhere; when?\tOslo\n",
        "Ask,City\nWhere?,\nWhen?,\nWho?,Oslo\n",
    ],
)
def test_a_tables_header_is_found_without_its_prompt_column(found, content):
    assert found(content, "cases.csv").names == ["ask", "city"]
    assert "This line has: ask, city." in refusal(content, "cases.csv")
    assert items(content, "cases.csv", user="ask")


def test_a_table_of_one_column_keeps_its_header_though_a_row_has_a_comma(found):
    assert found("Ask\nWhere; when?\nWho?\nWhy?\n", "cases.csv").names == ["ask"]


def test_a_row_that_names_groups_of_columns_is_not_the_header(found):
    assert found("Case,,Facts\nAsk,Topic,City\nWhere?,Post,Oslo\n", "cases.csv").names == ["ask", "topic", "city"]


def test_json_has_the_fields_of_its_rows_up_to_a_bad_one(found):
    assert found('{"Ask": "a"}\n{"item": {"Ask": "b", "city": 1}}\n{"cut', "a.jsonl").names == ["Ask", "city"]


def test_a_workbook_has_its_sheets_and_the_columns_of_the_chosen_one(found):
    content = workbook(Train=[["Cases"], ["Ask", "City"], ["a", "b"]], Test=[["Text"], ["c"]])
    everything = found(content, "cases.xlsx")
    assert (everything.names, everything.sheets) == (["ask", "city", "text"], ["Train", "Test"])
    assert found(content, "cases.xlsx", sheet="test").names == ["text"]


def test_a_file_that_is_no_dataset_has_no_columns(found):
    assert found(b"%PDF-1.7", "cases.pdf").names == []
