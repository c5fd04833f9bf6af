"""The daemon's clients for GitHub, GitLab and Gitea. Start with `protocol.py`."""
