"""The commands of `tokometer-exporter`, which `tokometer` has too."""
