"""Trainers and their steps. Their jobs have no file."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "trainers",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("deleted_at", sa.Float(), nullable=True),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("base_model_id", sa.String(), nullable=False),
        sa.Column("start_adapter_id", sa.String(), nullable=True),
        sa.Column("idle_seconds", sa.Float(), nullable=False),
        sa.Column("max_staleness", sa.Integer(), nullable=False),
        sa.Column("stepped_at", sa.Float(), nullable=False),
        sa.ForeignKeyConstraint(["base_model_id"], ["base_models.id"], name=op.f("fk_trainers_base_model_id")),
        sa.ForeignKeyConstraint(["start_adapter_id"], ["adapters.id"], name=op.f("fk_trainers_start_adapter_id")),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_trainers_tenant_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_trainers")),
        sa.UniqueConstraint("job_id", name=op.f("uq_trainers_job_id")),
    )
    with op.batch_alter_table("trainers") as batch_op:
        batch_op.create_index(batch_op.f("ix_trainers_tenant_id_name"), ["tenant_id", "name"], unique=False)

    op.create_table(
        "trainer_steps",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("deleted_at", sa.Float(), nullable=True),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=True),
        sa.Column("model", sa.String(), nullable=True),
        sa.Column("metrics", sa.JSON(), nullable=True),
        sa.Column("error", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_trainer_steps_job_id")),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_trainer_steps_tenant_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_trainer_steps")),
    )
    with op.batch_alter_table("trainer_steps") as batch_op:
        batch_op.create_index(batch_op.f("ix_trainer_steps_job_id_status"), ["job_id", "status"], unique=False)

    op.create_table(
        "trainer_step_contents",
        sa.Column("step_id", sa.String(), nullable=False),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.Column("content", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_trainer_step_contents_job_id")),
        sa.ForeignKeyConstraint(["step_id"], ["trainer_steps.id"], name=op.f("fk_trainer_step_contents_step_id")),
        sa.PrimaryKeyConstraint("step_id", name=op.f("pk_trainer_step_contents")),
    )
    with op.batch_alter_table("jobs") as batch_op:
        batch_op.alter_column("training_file_id", existing_type=sa.String(), nullable=True)
