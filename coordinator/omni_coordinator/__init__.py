"""The control plane: which replicas exist, and where new work may go. Nothing here is public."""
