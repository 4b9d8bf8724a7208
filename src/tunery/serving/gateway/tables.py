"""The table through which gateways share their rate limits."""

from sqlmodel import Field, SQLModel


class BucketRow(SQLModel, table=True):
    """One rate limit's token bucket. A bucket that is full needs no row."""

    __tablename__ = "rate_buckets"

    name: str = Field(primary_key=True)  # the limit's owner, unit and size
    full_at: float  # when the bucket will be full again, by the database's clock
