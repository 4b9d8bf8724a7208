"""Running an installation: start-up, the doctor, backups, clean-up and deleting a tenant."""
