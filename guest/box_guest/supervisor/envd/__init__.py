"""What E2B's SDKs expect inside a sandbox, where E2B runs a program called envd.

Messages have the JSON form of E2B's own, so the daemon passes them on unread.
"""
