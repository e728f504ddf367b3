"""Every Python process that a test starts runs this first."""

import gc

gc.set_threshold(50_000)  # or collecting takes a third of the time that torch takes to import
