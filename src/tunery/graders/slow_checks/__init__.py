"""Built-in graders that run in the sandbox, because an answer decides how much time and memory they take.

Each file is sent to the sandbox as source, so it can import nothing of Tunery's.
"""
