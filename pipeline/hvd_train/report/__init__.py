"""The report: what a run measured, as one page."""
