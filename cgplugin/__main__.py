"""Run the command line as `python -m cgplugin`."""

from cgplugin.cli.main import main

if __name__ == "__main__":
    main()
