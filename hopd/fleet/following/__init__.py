"""Watching forges: news on a pull request becomes a follow-up, and a labelled issue becomes a task."""
