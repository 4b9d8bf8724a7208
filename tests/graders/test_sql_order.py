"""The `sql` grader compares the order of rows by their values."""

from tunery.graders.slow_checks import sql


def test_rows_whose_hashes_are_equal_are_still_told_apart():
    setup = "CREATE TABLE t (n); INSERT INTO t VALUES (-1), (-2)"  # Python gives both numbers one hash
    item = {"setup": setup, "reference": "SELECT n FROM t ORDER BY n"}
    assert [sql.grade(f"SELECT n FROM t ORDER BY n {order}", item) for order in ("ASC", "DESC")] == [1, 0]
