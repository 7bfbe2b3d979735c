"""What other engines tell of their speed, one file for each. `engine.Engine` is their contract."""
