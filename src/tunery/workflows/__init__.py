"""What spans training and serving."""
