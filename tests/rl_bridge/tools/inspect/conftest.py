from tests.rl_bridge.conftest import cluster, url

__all__ = ["cluster", "url"]
