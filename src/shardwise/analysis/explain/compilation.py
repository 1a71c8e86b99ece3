"""Compiles a function, keeping what `explain` needs to know about it."""

import math
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir.dialects import sdy
from jax.sharding import NamedSharding

from shardwise import _compat
from shardwise.analysis.explain.hlo import Module
from shardwise.analysis.explain.partition_log import logging_partition_calls
from shardwise.analysis.explain.widening import WIDENED_DTYPE, payloads_before_widening
from shardwise.shardings.parts import MARK

# JAX caches a lowering, so threads that explain one function share its callbacks and its module.
_LOCK = threading.RLock()
_NARROW_TENSOR = rf"tensor<(?:\d+x)*(?:{WIDENED_DTYPE})"


class Compilation:
    """A compiled function.

    Attributes:
        module: The program as it will run.
        partitioned: The program just after XLA's SPMD partitioner, if it has `partition` callbacks
            or a dtype that the compiler widens. Otherwise it is `module`.
        log: The labels that those callbacks left in it.
        payloads: The bytes in each collective's operands, if the compiler may have widened them.
    """

    def __init__(self, fn: Callable[..., object], args: Sequence[object]):
        self._args = args
        jitted: Any = fn if hasattr(fn, "lower") else jax.jit(fn)
        try:
            lowered = jitted.lower(*args)
        except ValueError as error:
            if "only AbstractMesh" not in str(error):
                raise
            raise ValueError(
                "explain compiles, so it needs a mesh of devices, not an AbstractMesh. Simulate "
                "them with jax.config.update('jax_num_cpu_devices', n), and use jax.make_mesh."
            ) from None
        self._lowered = getattr(lowered, "lowered", lowered)  # `flax.nnx.jit` wraps JAX's
        holders, dump = _compat.partition_holders(self._lowered), None
        with _LOCK, logging_partition_calls(holders) as self.log:
            self._stablehlo: str = self._lowered.as_text()
            is_for_cpu = any(d.platform == "cpu" for d in _compat.devices_of(self._lowered) or ())
            is_widened = is_for_cpu and re.search(_NARROW_TENSOR, self._stablehlo)
            if holders or is_widened:
                self._compiled, dump = _compile_with_dump(self._lowered)
            elif jax.config.jax_compilation_cache_dir:
                # A cached executable may hold the source lines of another, equal program.
                self._compiled = _compat.compile_afresh(self._lowered, {})
            else:
                self._compiled = self._lowered.compile()
        text = self._compiled.as_text()
        if not text:
            raise RuntimeError("This backend does not show its compiled programs.")
        self.module = Module(text)
        self.partitioned = Module(dump) if dump else self.module
        counts = re.findall(r"(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0])
        self.n_devices = math.prod(map(int, counts))
        self.payloads = (
            payloads_before_widening(self.module, self.partitioned) if is_widened else {}
        )

    @cached_property
    def meshes(self) -> list[Mapping[str, int]]:
        """The axis sizes of each mesh that the program uses, those of the arguments first."""
        shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(self._args)]
        shardings += jax.tree.leaves(self._compiled.output_shardings)
        meshes = [s.mesh.shape for s in shardings if isinstance(s, NamedSharding)]
        for op in self._lowered.compiler_ir().body:
            if op.operation.name == "sdy.mesh":
                axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(op.attributes["mesh"]).axes)
                meshes.append({axis.name: axis.size for axis in axes})
        # An op's mesh of parts of axes is left out, so that a report names the user's axes.
        whole = (mesh for mesh in meshes if MARK not in mesh)
        distinct = dict.fromkeys(tuple(mesh.items()) for mesh in whole)
        return [dict(m) for m in distinct if math.prod(n for _, n in m) == self.n_devices]

    @cached_property
    def lowered(self) -> Module:
        """The program before XLA's passes, some of which drop an instruction's name and line.

        Prefer the StableHLO: this conversion aborts the process if an axis name is not ASCII.
        """
        return Module(self._lowered.compiler_ir("hlo").as_hlo_module().to_string())

    @cached_property
    def writes_collectives(self) -> bool:
        return re.search("(replica_groups|source_target_pairs) = ", self._stablehlo) is not None

    def has_global_shapes(self, target: str, shapes: list[tuple[int, ...]]) -> bool:
        """Whether a custom call had operands of these shapes before partitioning too."""
        sizes = ["".join(f"{size}x" for size in shape) for shape in shapes]
        call = rf'custom_call @"?{re.escape(target)}"?\(.* : \((.*)\) ->'
        found = re.findall(call, self._stablehlo)
        return any(re.findall(r"tensor<((?:\d+x)*)", operands) == sizes for operands in found)


def _compile_with_dump(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, str | None]:
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        compiled = _compat.compile_afresh(lowered, options)
        dumps = Path(folder).glob("*after_spmd-partitioning*.txt")
        return compiled, next((dump.read_text(errors="replace") for dump in dumps), None)
