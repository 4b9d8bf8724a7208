"""The routes for making a model: files, graders, jobs and their rollouts, trainers, evaluations and schedules."""
