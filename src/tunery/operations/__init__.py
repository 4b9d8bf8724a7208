"""Work on an installation as a whole, most of which the operator starts from the CLI.

`startup.py` opens the database, the blob store and compute. `doctor.py` checks that they work, `backup.py` backs up and
restores, and `cleanup.py` lists the chores that every server repeats in the background.
"""
