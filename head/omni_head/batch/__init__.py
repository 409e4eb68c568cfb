"""`omni-head run --input`: a file of prompts in, a folder of answers out."""
