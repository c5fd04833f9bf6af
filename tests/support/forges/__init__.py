"""The conformance suite for forges, and the forges that it runs against.

Each has a stage: one repository, on which a test plays everyone but hopd. `world.py` is the stage of all three fakes.
"""
