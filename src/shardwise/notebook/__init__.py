"""What only the chapters need. It may change from one release to the next."""

from shardwise.notebook.devices import simulate_devices, use_devices
from shardwise.notebook.older_jax import load_ipython_extension
from shardwise.notebook.recorder import record

__all__ = ["load_ipython_extension", "record", "simulate_devices", "use_devices"]
