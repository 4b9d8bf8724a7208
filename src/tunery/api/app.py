"""The app factory. All wiring is here, but for the choice of seams."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from sqlalchemy import text

from tunery import console
from tunery.accounts.webhooks import reconciler as webhook_reconciler
from tunery.accounts.webhooks.tables import WebhookRow
from tunery.api import errors, monitoring
from tunery.api.guard import Guard
from tunery.api.routes import admin, admin_billing, attempts
from tunery.api.routes.accounts import billing, keys, sign_in, usage, webhooks
from tunery.api.routes.serving import aliases, deployments, inference, models, traffic
from tunery.api.routes.training import art, evaluations, files, graders, jobs, rollouts, schedules, trainers
from tunery.billing.stripe import export, inbox
from tunery.billing.stripe.tables import CustomerRow, NoticeRow
from tunery.continuous import reconciler as schedule_reconciler
from tunery.continuous.tables import ScheduleRow
from tunery.core.cache import BriefCache
from tunery.core.leases import reconciler, repeating
from tunery.core.platform import Platform
from tunery.evaluations import reconciler as evaluation_reconciler
from tunery.evaluations.promotions import reconciler as promotion_reconciler
from tunery.evaluations.promotions.tables import PromotionRow
from tunery.evaluations.tables import EvaluationRow
from tunery.files import reconciler as file_reconciler
from tunery.files.tables import FileRow
from tunery.grading.grader_runs import GraderRuns
from tunery.grading.judge_calls import Calls
from tunery.operations import cleanup
from tunery.serving.deployments import reconciler as deployment_reconciler
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.gateway.service import Gateway
from tunery.serving.pools import reconciler as pool_reconciler
from tunery.serving.pools.tables import PoolRow
from tunery.trainer_jobs.jobs import reconciler as job_reconciler
from tunery.trainer_jobs.jobs.references import jobs_using
from tunery.trainer_jobs.jobs.tables import JobRow


def create_app(platform: Platform) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.gateway = Gateway(platform, app.state.routes)
        calls = app.state.grader_runs.calls = Calls(platform, app.state.gateway)
        background = _start_reconcilers(platform)
        try:
            yield
        finally:
            await calls.close()
            await app.state.gateway.close()
            await asyncio.to_thread(background.close)

    # No /docs: that page loads scripts from elsewhere.
    app = FastAPI(title="Tunery", version=version("tunery"), lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.platform = platform
    app.state.grader_runs = GraderRuns(platform)
    app.state.callers, app.state.routes = BriefCache(), BriefCache()
    app.add_middleware(Guard, platform=platform, callers=app.state.callers)
    errors.install(app)
    for routes in (
        inference,
        files,
        jobs,
        rollouts,
        graders,
        trainers,
        art,
        evaluations,
        models,
        aliases,
        traffic,
        schedules,
        deployments,
        keys,
        usage,
        billing,
        webhooks,
        sign_in,
        admin,
        admin_billing,
    ):
        app.include_router(routes.router)
    app.include_router(attempts.router, include_in_schema=False)
    app.include_router(console.router)

    @app.get("/healthz", tags=["health"], openapi_extra={"security": []})
    def health() -> dict[str, str]:
        with platform.db.read() as session:
            session.connection().execute(text("SELECT 1"))
        return {"status": "ok"}

    @app.get("/metrics", tags=["health"], response_class=PlainTextResponse)
    def metrics() -> PlainTextResponse:
        return PlainTextResponse(monitoring.exposition(platform), media_type=CONTENT_TYPE_LATEST)

    _declare_keys(app)
    return app


def _start_reconcilers(platform: Platform) -> ExitStack:
    stack = ExitStack()
    if not platform.settings.reconcile:
        return stack
    stack.callback(platform.compute.close)
    stack.enter_context(repeating("janitor", partial(cleanup.tidy, platform)))
    stack.enter_context(reconciler(platform.db, JobRow, partial(job_reconciler.step, platform)))
    stack.enter_context(reconciler(platform.db, PoolRow, partial(pool_reconciler.step, platform)))
    stack.enter_context(reconciler(platform.db, DeploymentRow, partial(deployment_reconciler.step, platform)))
    stack.enter_context(reconciler(platform.db, FileRow, partial(file_reconciler.step, platform, jobs_using)))
    stack.enter_context(reconciler(platform.db, EvaluationRow, partial(evaluation_reconciler.step, platform)))
    stack.enter_context(reconciler(platform.db, PromotionRow, partial(promotion_reconciler.step, platform)))
    stack.enter_context(reconciler(platform.db, ScheduleRow, partial(schedule_reconciler.step, platform), poll=0.5))
    for _ in range(webhook_reconciler.SENDERS):
        stack.enter_context(reconciler(platform.db, WebhookRow, partial(webhook_reconciler.step, platform), poll=1))
    if platform.settings.stripe_key:
        stack.enter_context(reconciler(platform.db, CustomerRow, partial(export.step, platform), poll=1))
        stack.enter_context(reconciler(platform.db, NoticeRow, partial(inbox.step, platform), poll=1))
    return stack


def _declare_keys(app: FastAPI) -> None:
    """The guard checks keys outside any route, so FastAPI cannot tell that they are needed."""
    build = app.openapi

    def with_keys() -> dict[str, object]:
        spec = build()
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return {**spec, "security": [{"key": []}]}

    app.openapi = with_keys  # type: ignore[method-assign]
