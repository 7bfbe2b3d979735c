from .commands.main import main

main(prog_name="tokometer-exporter")
