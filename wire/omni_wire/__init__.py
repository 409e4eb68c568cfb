"""The data plane between a head and a replica. Nothing here is public."""
