"""The verl checkpoint engine named `rl_bridge`. verl finds it by entry point. See docs/frameworks.md."""

__all__: list[str] = []
