from omni_head.cli import main

main(prog_name="omni-head")
