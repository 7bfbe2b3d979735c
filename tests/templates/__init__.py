"""A matrix of histories and replies, to run over chat templates. `__main__` takes a folder of real ones."""
