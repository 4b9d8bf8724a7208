"""What a model needs of a card's or a machine's memory, and how workloads are sized to fit. It imports no torch."""
