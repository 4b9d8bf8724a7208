"""Writes charges straight to a ledger, for tests that need spending but no model."""

import time
from contextlib import closing

from tunery.billing import ledger
from tunery.core.database import Database
from tunery.core.ids import new_id


def charge(db, tenant_id, dollars, key_id="", model="a-model", at=None):
    """Charge a whole number of dollars, for tokens that cost a dollar each."""
    made = ledger.Charge(
        tenant_id, "output_tokens", new_id("test-"), dollars, 10**12, model, key_id, created_at=at or time.time()
    )
    with db.write() as session:
        ledger.append(session, [made])


def charge_on(server, *arguments, **options):
    """Do as `charge` does, on a real server that uses SQLite."""
    with closing(Database(f"sqlite:///{server.folder}/tunery.db")) as db:
        charge(db, *arguments, **options)
