"""The entry point of `python -m tfbridge`."""

from tfbridge.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
