"""Workers on Ray, on this machine or on a cluster. Nothing outside this package imports Ray."""

from forelens.errors import SettingsError

try:
    import ray  # noqa: F401
except ImportError as error:
    raise SettingsError(
        "--ray needs Ray, which is not installed. Install forelens with its [ray] extra, or run "
        "`pip install ray`."
    ) from error

from forelens.runs.cluster.connecting import connected
from forelens.runs.cluster.pool import ray_pool
from forelens.runs.cluster.shipping import DriverFolder

__all__ = ["DriverFolder", "connected", "ray_pool"]
