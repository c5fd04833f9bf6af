"""E2B's API, for its own SDKs: a control plane below API_PATH, and each sandbox's envd at the root."""

API_PATH = "/e2b"
