"""Every request by which a tenant has the control plane load its code."""

import json

from tests.support import desk, tasks


def load_by_every_route(http, model, expression):
    """Send each route code that raises the value of `expression` as it loads, and return the replies by route."""
    code = {"type": "python", "source": f"import os\nraise RuntimeError({expression})"}
    row = json.dumps(desk.ITEM).encode()
    file = http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": row}).json()["id"]
    job = http.post("/v1/fine_tuning/jobs", json={**tasks.job_body(file), "model": model}).json()["id"]
    http.post(f"/v1/fine_tuning/jobs/{job}/cancel").raise_for_status()
    http.put("/v1/aliases/live", json={"model": model}).raise_for_status()
    http.patch("/v1/traffic/settings", json={"enabled": True}).raise_for_status()
    schedule = {"budget_micros": 1, "max_completion_tokens": 8, "hyperparameters": tasks.QUICK}
    requests = {
        "POST /v1/fine_tuning/alpha/graders/validate": {"grader": code},
        "POST /v1/fine_tuning/alpha/graders/run": {"grader": code, "model_sample": ""},
        "PUT /v1/graders/name": {"grader": code},
        "POST /v1/graders/audit": {"grader": code, "file": file},
        "POST /v1/environments/try": {"environment": code, "file": file, "answer": "done"},
        f"POST /v1/fine_tuning/jobs/{job}/rescore": {"grader": code},
        f"POST /v1/fine_tuning/jobs/{job}/resume": {"grader": code},
        "PUT /v1/aliases/live/schedule": {"grader": code, **schedule},
    }
    return {route: http.request(*route.split(), json=body).text for route, body in requests.items()}
