"""The `tunery` command. Start with `main.py`, which names every command and group of commands.

Most commands call the SDK and print the result. Server code is imported only inside the commands that need it, so the
other commands work with only the SDK installed.
"""
