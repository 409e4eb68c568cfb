"""Python runs this as each of vLLM's processes starts."""

import gc

gc.set_threshold(20_000)  # At the default, collections take a fifth of the time to import vLLM.
