"""Caps, budgets, estimates, the price book, webhooks and Stripe."""

import time
from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "prices",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("effective_at", sa.Float(), nullable=False),
        sa.Column("model", sa.String(), nullable=True),
        sa.Column("hardware_profile", sa.String(), nullable=True),
        sa.Column("rates", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_prices")),
    )
    op.create_table(
        "stripe_notices",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("next_run_at", sa.Float(), nullable=True),
        sa.Column("lease_token", sa.String(), nullable=True),
        sa.Column("lease_expires_at", sa.Float(), nullable=True),
        sa.Column("type", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_stripe_notices")),
    )
    with op.batch_alter_table("stripe_notices") as batch_op:
        batch_op.create_index(batch_op.f("ix_stripe_notices_created_at"), ["created_at"], unique=False)
        batch_op.create_index(batch_op.f("ix_stripe_notices_next_run_at"), ["next_run_at"], unique=False)

    op.create_table(
        "batch_carries",
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("month", sa.String(), nullable=False),
        sa.Column("meter", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("carry", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_batch_carries_tenant_id")),
        sa.PrimaryKeyConstraint("tenant_id", "month", "meter", "model", name=op.f("pk_batch_carries")),
    )
    op.create_table(
        "batches",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("meter", sa.String(), nullable=False),
        sa.Column("month", sa.String(), nullable=False),
        sa.Column("micros", sa.BigInteger(), nullable=False),
        sa.Column("timestamp", sa.BigInteger(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("round", sa.Integer(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("first_try_at", sa.Float(), nullable=True),
        sa.Column("last_try_at", sa.Float(), nullable=True),
        sa.Column("error", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_batches_tenant_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_batches")),
    )
    with op.batch_alter_table("batches") as batch_op:
        batch_op.create_index(batch_op.f("ix_batches_status_tenant_id"), ["status", "tenant_id"], unique=False)
        batch_op.create_index(batch_op.f("ix_batches_tenant_id_month"), ["tenant_id", "month"], unique=False)
        batch_op.create_index(batch_op.f("ix_batches_tenant_id_timestamp"), ["tenant_id", "timestamp"], unique=False)

    op.create_table(
        "spending",
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("owner_id", sa.String(), nullable=False),
        sa.Column("month", sa.String(), nullable=False),
        sa.Column("micros", sa.Float(), nullable=False),
        sa.Column("announced_limit", sa.BigInteger(), nullable=True),
        sa.Column("announced_percent", sa.Integer(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_spending_tenant_id")),
        sa.PrimaryKeyConstraint("tenant_id", "owner_id", "month", name=op.f("pk_spending")),
    )
    op.create_table(
        "stripe_customers",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("next_run_at", sa.Float(), nullable=True),
        sa.Column("lease_token", sa.String(), nullable=True),
        sa.Column("lease_expires_at", sa.Float(), nullable=True),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("notices", sa.Integer(), nullable=False),
        sa.Column("restored_at", sa.Float(), nullable=True),
        sa.Column("notices_seen", sa.Integer(), nullable=False),
        sa.Column("refreshed_at", sa.Float(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("periods", sa.JSON(), nullable=False),
        sa.Column("frozen_at", sa.Float(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_stripe_customers_tenant_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_stripe_customers")),
        sa.UniqueConstraint("tenant_id", name=op.f("uq_stripe_customers_tenant_id")),
    )
    with op.batch_alter_table("stripe_customers") as batch_op:
        batch_op.create_index(batch_op.f("ix_stripe_customers_next_run_at"), ["next_run_at"], unique=False)

    op.create_table(
        "webhooks",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("next_run_at", sa.Float(), nullable=True),
        sa.Column("lease_token", sa.String(), nullable=True),
        sa.Column("lease_expires_at", sa.Float(), nullable=True),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("deleted_at", sa.Float(), nullable=True),
        sa.Column("url", sa.String(), nullable=False),
        sa.Column("events", sa.JSON(), nullable=True),
        sa.Column("sealed_secret", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_webhooks_tenant_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_webhooks")),
    )
    with op.batch_alter_table("webhooks") as batch_op:
        batch_op.create_index(batch_op.f("ix_webhooks_next_run_at"), ["next_run_at"], unique=False)
        batch_op.create_index(batch_op.f("ix_webhooks_tenant_id_created_at"), ["tenant_id", "created_at"], unique=False)

    op.create_table(
        "webhook_deliveries",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("deleted_at", sa.Float(), nullable=True),
        sa.Column("webhook_id", sa.String(), nullable=False),
        sa.Column("type", sa.String(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("due_at", sa.Float(), nullable=True),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_webhook_deliveries_tenant_id")),
        sa.ForeignKeyConstraint(["webhook_id"], ["webhooks.id"], name=op.f("fk_webhook_deliveries_webhook_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_webhook_deliveries")),
    )
    with op.batch_alter_table("webhook_deliveries") as batch_op:
        batch_op.create_index(
            batch_op.f("ix_webhook_deliveries_webhook_id_created_at"), ["webhook_id", "created_at"], unique=False
        )
        batch_op.create_index(
            batch_op.f("ix_webhook_deliveries_webhook_id_due_at"), ["webhook_id", "due_at"], unique=False
        )

    with op.batch_alter_table("api_keys") as batch_op:
        batch_op.add_column(sa.Column("monthly_cap_micros", sa.BigInteger(), nullable=True))

    with op.batch_alter_table("deployments") as batch_op:
        batch_op.add_column(sa.Column("merged_at", sa.Float(), nullable=True))
        batch_op.add_column(sa.Column("size", sa.BigInteger(), nullable=False, server_default="0"))

    with op.batch_alter_table("jobs") as batch_op:
        batch_op.add_column(sa.Column("budget_micros", sa.BigInteger(), nullable=True))
        batch_op.add_column(sa.Column("pace", sa.JSON(), nullable=True))
        batch_op.add_column(sa.Column("paced_at", sa.Float(), nullable=True))
        batch_op.add_column(sa.Column("estimate", sa.JSON(), nullable=True))
        batch_op.add_column(sa.Column("finishes_at", sa.Float(), nullable=True))
        batch_op.create_index(batch_op.f("ix_jobs_base_model_id_paced_at"), ["base_model_id", "paced_at"], unique=False)

    with op.batch_alter_table("ledger") as batch_op:
        batch_op.add_column(sa.Column("note", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("batch_id", sa.String(), nullable=True))
        batch_op.create_index(
            "ix_ledger_unsent",
            ["tenant_id", "meter", "created_at"],
            unique=False,
            sqlite_where=sa.text("batch_id IS NULL"),
            postgresql_where=sa.text("batch_id IS NULL"),
        )

    with op.batch_alter_table("tenants", recreate="never") as batch_op:
        batch_op.add_column(sa.Column("monthly_cap_micros", sa.BigInteger(), nullable=True))
        batch_op.add_column(sa.Column("own_cap_micros", sa.BigInteger(), nullable=True))
        batch_op.add_column(sa.Column("payment_stops_at", sa.Float(), nullable=True))
        batch_op.add_column(sa.Column("payment_exempt", sa.Boolean(), nullable=False, server_default=sa.false()))
        batch_op.add_column(sa.Column("storage_metered_at", sa.Float(), nullable=True))
        batch_op.add_column(sa.Column("storage_carry", sa.Float(), nullable=False, server_default="0"))
    _add_up_spending()


def _add_up_spending() -> None:
    connection, exact = op.get_bind(), Counter[tuple[str, str, str]]()
    totals = sa.text("SELECT tenant_id, day, job_id, key_id, rate, quantity FROM ledger_totals")
    for tenant_id, day, job_id, key_id, rate, quantity in connection.execute(totals):
        month = time.strftime("%Y-%m", time.gmtime(day * 86_400))
        for owner in {("", month), (key_id, month), (job_id, "") if job_id else ("", month)}:
            exact[tenant_id, *owner] += rate * quantity
    insert = sa.text("INSERT INTO spending (tenant_id, owner_id, month, micros) VALUES (:t, :o, :m, :micros)")
    for (tenant_id, owner_id, month), amount in exact.items():
        connection.execute(insert, {"t": tenant_id, "o": owner_id, "m": month, "micros": amount / 1_000_000})
