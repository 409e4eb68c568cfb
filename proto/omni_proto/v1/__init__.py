"""Generated from coordinator.proto by `make proto`."""
