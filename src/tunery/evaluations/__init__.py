"""Evaluations, which compare models on a file, and promotions, which move an alias to the winner."""
