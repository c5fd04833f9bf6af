"""Carries a task through its phases: a machine, the run, the save, the check and the push."""
