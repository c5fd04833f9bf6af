"""Stands in for envd, the program that E2B runs inside each sandbox and that its SDKs talk to.

Messages have the JSON form of E2B's own, so the daemon passes them on unread.
"""
