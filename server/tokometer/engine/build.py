"""Tells one build of the engine from another, so that a history sees an upgrade as a change of setup."""

import hashlib
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch

PACKAGES = ("tokometer", "tokometer_kernels")
CODE_SUFFIXES = (".py", ".so")
DIGEST_CHARACTERS = 7


def build_version() -> str:
    """Such as 0.1.0+3f2a9c1. An update from a checkout often keeps the release's number, but not the rest."""
    digest = hashlib.sha256(torch.__version__.encode())
    folders = {Path(folder) for package in PACKAGES for folder in import_module(package).__path__}
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in CODE_SUFFIXES]
    for content in sorted(hashlib.sha256(file.read_bytes()).digest() for file in files):
        digest.update(content)
    return f"{version('tokometer')}+{digest.hexdigest()[:DIGEST_CHARACTERS]}"
