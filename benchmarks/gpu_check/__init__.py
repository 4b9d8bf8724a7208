"""`make gpu-check`: proves the CUDA paths on random weights, on every card that it finds, with no download."""
