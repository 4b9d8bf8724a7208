"""What the resources' modules lean on: uploads, downloads, a job's progress display and a deployment's benchmark."""
