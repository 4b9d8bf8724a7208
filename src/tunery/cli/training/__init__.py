"""The commands for making a model: files, graders, environments, jobs, trainers, evaluations and schedules."""
