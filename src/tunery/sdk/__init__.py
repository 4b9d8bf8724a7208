"""The Python SDK, with a sync client and an async client.

Start with `client.py`. `resources.py` lists the methods of `client.jobs`, `client.files` and so on, and names the
function behind each. Those functions are in the module that is named for the resource, such as `jobs.py`.

`transport/` runs them over HTTP, `grader_source/` turns graders into source that can be sent, and `helpers/` holds the
other shared parts.
"""
