"""The API's endpoints, in one module for each resource. A route parses its request, calls one function and returns.

A route's docstring is its description in the OpenAPI spec, and its function's name is part of its operation id.
"""
