"""The ways in which models write tool calls and reasoning. Each family's file names those that its models use.

`chat_format.py` says what a format declares, and `hermes.py` is the simplest. `tunery.answers` reads an answer in any
of them.
"""
