"""The real Scheduler, Admission and Registry, on a simulated clock and network, under seeded faults."""
