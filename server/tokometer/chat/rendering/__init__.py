"""Fits a chat to a template, and renders it."""
