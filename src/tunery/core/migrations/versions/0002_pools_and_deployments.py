"""Deployments, pools of several replicas, revisions of base models, and thinking."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "deployments",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("next_run_at", sa.Float(), nullable=True),
        sa.Column("lease_token", sa.String(), nullable=True),
        sa.Column("lease_expires_at", sa.Float(), nullable=True),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("deleted_at", sa.Float(), nullable=True),
        sa.Column("key_id", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("source_model", sa.String(), nullable=False),
        sa.Column("base_model_id", sa.String(), nullable=False),
        sa.Column("adapter_id", sa.String(), nullable=True),
        sa.Column("asked_precision", sa.String(), nullable=False),
        sa.Column("min_replicas", sa.Integer(), nullable=False),
        sa.Column("max_replicas", sa.Integer(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("error", sa.JSON(), nullable=True),
        sa.Column("merge", sa.JSON(), nullable=True),
        sa.Column("merge_attempt_id", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["adapter_id"], ["adapters.id"], name=op.f("fk_deployments_adapter_id")),
        sa.ForeignKeyConstraint(["base_model_id"], ["base_models.id"], name=op.f("fk_deployments_base_model_id")),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_deployments_tenant_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_deployments")),
        sa.UniqueConstraint("tenant_id", "model", name=op.f("uq_deployments_tenant_id_model")),
    )
    with op.batch_alter_table("deployments") as batch_op:
        batch_op.create_index(batch_op.f("ix_deployments_adapter_id"), ["adapter_id"], unique=False)
        batch_op.create_index(batch_op.f("ix_deployments_next_run_at"), ["next_run_at"], unique=False)
        batch_op.create_index(batch_op.f("ix_deployments_status"), ["status"], unique=False)
        batch_op.create_index(
            batch_op.f("ix_deployments_tenant_id_created_at"), ["tenant_id", "created_at"], unique=False
        )

    op.create_table(
        "pool_demand",
        sa.Column("pool_id", sa.String(), nullable=False),
        sa.Column("gateway_id", sa.String(), nullable=False),
        sa.Column("reported_at", sa.Float(), nullable=False),
        sa.Column("requests", sa.Integer(), nullable=False),
        sa.Column("by_replica", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["pool_id"], ["pools.id"], name=op.f("fk_pool_demand_pool_id")),
        sa.PrimaryKeyConstraint("pool_id", "gateway_id", name=op.f("pk_pool_demand")),
    )
    with op.batch_alter_table("adapters") as batch_op:
        batch_op.add_column(sa.Column("thinking", sa.Boolean(), nullable=False, server_default=sa.false()))

    with op.batch_alter_table("attempts") as batch_op:
        batch_op.add_column(sa.Column("adapters", sa.JSON(), nullable=True))
        batch_op.add_column(sa.Column("draining_at", sa.Float(), nullable=True))
        batch_op.create_index(batch_op.f("ix_attempts_owner_id_ended_at"), ["owner_id", "ended_at"], unique=False)

    with op.batch_alter_table("base_models") as batch_op:
        batch_op.add_column(sa.Column("name", sa.String(), nullable=False, server_default=""))
        batch_op.add_column(sa.Column("tenant_id", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("retired_at", sa.Float(), nullable=True))
        batch_op.create_index(batch_op.f("ix_base_models_name"), ["name"], unique=False)
    op.execute("UPDATE base_models SET name = id")

    with op.batch_alter_table("pools") as batch_op:
        batch_op.add_column(sa.Column("deployment_id", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("min_replicas", sa.Integer(), nullable=True))
        batch_op.add_column(sa.Column("max_replicas", sa.Integer(), nullable=True))
        batch_op.add_column(sa.Column("pinned", sa.JSON(), nullable=True))
        batch_op.add_column(sa.Column("scale", sa.JSON(), nullable=True))
        batch_op.add_column(sa.Column("error", sa.String(), nullable=True))

    with op.batch_alter_table("tenants") as batch_op:
        batch_op.add_column(sa.Column("dedicated_replicas", sa.Integer(), nullable=False, server_default="2"))
