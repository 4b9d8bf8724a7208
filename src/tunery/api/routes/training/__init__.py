"""The routes for making a model: graders, jobs, trainers, evaluations and schedules."""
