"""The `tunery` command. Server code is imported only inside the commands that need it."""
