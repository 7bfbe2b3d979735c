"""Watches another engine, by polls, through its log or as a proxy, and serves the figures as our own."""
