from omni_replica.cli import main

main(prog_name="omni-replica")
