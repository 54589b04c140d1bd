"""Helpers that several packages share. Private, and imports nothing of ours."""
