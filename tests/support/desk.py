"""A small environment: a tally that starts from the row, and must reach its goal."""

SOURCE = """
import random, sqlite3, time

database = sqlite3.connect("tally.db")
database.execute("PRAGMA synchronous = OFF")

def reset(item):
    database.execute("CREATE TABLE tally AS SELECT ? AS n", [item["start"]])

def add(n: int) -> int:
    "Add to it."
    database.execute("UPDATE tally SET n = n + ?", [n])
    return _tally()

def _tally():
    return database.execute("SELECT n FROM tally").fetchone()[0]

def reward(sample, item):
    return float(_tally() == item["goal"]) + sample["output_text"].count("k") / 10
"""
ITEM = {"messages": [{"role": "user", "content": "Go"}], "start": 1, "goal": 3}


def python(more="", **limits):
    return {"type": "python", "source": SOURCE + more, **limits}


def written(n):
    return f'<tool_call>{{"name": "add", "arguments": {{"n": {n}}}}}</tool_call>'


def add(n):
    return {"name": "add", "arguments": {"n": n}}
