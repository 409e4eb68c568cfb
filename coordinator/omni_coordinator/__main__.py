from omni_coordinator.cli import main

main()
