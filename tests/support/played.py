"""A job on the staged server whose runner the test plays, so that it reports exactly the answers that a test needs."""

import json
import socket
import threading
from contextlib import contextmanager
from statistics import fmean

import uvicorn
from sqlmodel import select

from tests.support import tasks
from tunery.runner.scoring import SameAnswers
from tunery.schemas.rollouts import SAME_ANSWER_PROMPTS
from tunery.trainer_jobs.jobs.tables import EventRow, JobRow
from tunery.trainer_jobs.review import revisions

JOBS = "/v1/fine_tuning/jobs"


@contextmanager
def listening(stage):
    """Serve the staged server's routes on a port, for a browser. Yield its URL."""
    server = uvicorn.Server(uvicorn.Config(stage.app, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def sample(answer, score=0.5, tokens=1, **fields):
    return {"answer": answer, "score": score, "token_ids": [1] * tokens, **fields}


class PlayedJob:
    """With `task`, the job has that task and one named "other", whose answers no filter on `task` may let through."""

    def __init__(self, stage, client, task=None, **hyperparameters):
        self.stage = stage
        self.client = client
        self.task = task
        file = client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": ("rows.jsonl", b"{}")}).json()
        body = tasks.job_body(file["id"], **{"max_steps": 40, "group_size": 2, **hyperparameters})
        if task:
            method = body["method"]["reinforcement"]
            inputs = {"grader": method.pop("grader"), "training_file": file["id"]}
            method["tasks"] = [{"name": name, **inputs} for name in ("other", task)]
        self.id = stage.admit(client.post(JOBS, json=body).raise_for_status().json()["id"])
        self.path = f"{JOBS}/{self.id}"
        self._same_answers = SameAnswers(16, SAME_ANSWER_PROMPTS)

    def get(self, subpath, **query):
        return self.client.get(f"{self.path}/{subpath}", params=query).raise_for_status().json()["data"]

    def alarms(self):
        return [event for event in self.get("events", order="asc", limit=1000) if "alarm" in event["data"]]

    def report(self, step, groups=(), validation=()):
        """Report a step's groups of samples and its validation's samples, with the metrics that a runner would."""
        metrics = self._training_metrics(step, groups) | _validation_metrics(validation)
        reports = []
        for split, own in [("training", groups), ("validation", [[each] for each in validation])]:
            by_task = [(self.task or "", samples) for samples in own]
            if self.task and own:
                by_task.append(("other", [sample("other task", 1, 500, error="other", finish_reason="length")]))
            for place, (task, samples) in enumerate(by_task):
                row = {"place": place, "line": place + 1, "item": json.dumps(tasks.rows(place + 1)[-1])}
                reports.append({"step": step, "split": split, "task": task, "samples": samples, **row})
        data = {"step": step, **metrics, **({"tasks": {self.task: metrics}} if self.task else {})}
        workload = self.stage.workload(self.id)
        workload.post("rollouts", json={"groups": reports}).raise_for_status()
        event = {"key": f"metrics-{step}", "type": "metrics", "message": f"Step {step}", "data": data}
        workload.post("events", json=event).raise_for_status()

    def pause_at(self, step, reason="review"):
        self.stage.checkpoint(self.id, step).raise_for_status()
        self.stage.change(JobRow, self.id, paused_for=reason)
        self.stage.pause(self.id)

    def resume(self, grader=None):
        graders = grader and {self.task: grader}
        revisions.request_resume(self.stage.platform, self.stage.job(self.id).tenant_id, self.id, graders)
        self.stage.reconcile()

    def store_alarms_as_earlier_releases_did(self):
        with self.stage.platform.db.write() as session:
            for row in session.exec(select(EventRow).filter_by(job_id=self.id)):
                row.data = {name: value for name, value in row.data.items() if name != "rollouts"}

    def _training_metrics(self, step, groups):
        samples = [each for group in groups for each in group]
        if not samples:
            return {}
        for place, group in enumerate(groups):
            self._same_answers.observe(f"{step} {place}".encode(), [each["answer"] for each in group])
        return {
            "train_mean_reward": fmean(each["score"] for each in samples),
            "train_max_reward": max(each["score"] for each in samples),
            "train_groups": len(groups),
            "train_samples": len(samples),
            "train_grader_errors": sum("error" in each for each in samples),
            "train_truncated": sum(each.get("finish_reason") == "length" for each in samples),
            "completion_tokens_mean": fmean(len(each["token_ids"]) for each in samples),
            "groups_without_signal": sum(len({each["score"] for each in group}) == 1 for group in groups),
            "same_answer_share": self._same_answers.share,
        }


def _validation_metrics(samples):
    if not samples:
        return {}
    same_answers = SameAnswers(8, len(samples))
    for place, each in enumerate(samples):
        same_answers.observe(bytes([place]), [each["answer"]])
    evaluated = [each["evaluation_score"] for each in samples if "evaluation_score" in each]
    return {
        "full_valid_mean_reward": fmean(each["score"] for each in samples),
        "full_valid_evaluation_score": fmean(evaluated) if evaluated else None,
        "valid_samples": len(samples),
        "valid_grader_errors": sum("error" in each for each in samples),
        "valid_evaluation_errors": sum("evaluation_error" in each for each in samples),
        "valid_same_answer_share": same_answers.share,
    }
