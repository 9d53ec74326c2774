"""What the fork server imports once for all the servers."""

from . import serve_sglang  # isort: skip  # noqa: F401  # sets the environment

import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
