"""The headless Chromium behind `box-guest browse`."""
