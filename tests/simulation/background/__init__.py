"""Background jobs while heads die, freeze and drain, and while their store is away."""
