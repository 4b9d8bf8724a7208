"""`make gpu-check`: proves the CUDA paths on random weights, with no download and no vLLM."""
