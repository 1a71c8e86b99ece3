"""Compiles a function, keeping what `explain` needs to know about it."""

import math
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import jax
from jax.sharding import NamedSharding

from shardwise import _compat
from shardwise.analysis.explain.hlo import Instruction, Module
from shardwise.analysis.explain.partition_log import logging_partition_calls
from shardwise.analysis.explain.widening import WIDENED_DTYPE, payloads_before_widening

# JAX caches a lowering, so threads that explain one function share its callbacks and its module.
_LOCK = threading.RLock()
_MLIR_AXIS = r'"((?:[^"\\]|\\.)*)"=(\d+)'
_NARROW_TENSOR = rf"tensor<(?:\d+x)*(?:{WIDENED_DTYPE})"


class Compilation:
    """A compiled function.

    Attributes:
        module: The program as it will run.
        partitioned: The program just after XLA's SPMD partitioner, if it has `partition` callbacks
            or a dtype that the compiler widens.
        log: What those callbacks received and returned.
        payloads: The bytes in each collective's operands, if the compiler may have widened them.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[object]):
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
        self.partitioned: Module | None = None
        callback_infos = _compat.partition_holders(self._lowered)
        with _LOCK, logging_partition_calls(callback_infos) as self.log:
            self._stablehlo: str = self._lowered.as_text()
            is_widened = self._is_for_cpu() and re.search(_NARROW_TENSOR, self._stablehlo)
            if callback_infos or is_widened:
                self._compiled = self._compile_with_dump()
            elif jax.config.jax_compilation_cache_dir:
                # A cached executable may hold the source lines of another, equal program.
                self._compiled = _compat.compile_afresh(self._lowered, {})
            else:
                self._compiled = self._lowered.compile()
        text = self._compiled.as_text()
        if not text:
            raise RuntimeError("This backend does not show its compiled programs.")
        self.module = Module(text)
        counts = re.findall(r"(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0])
        self.n_devices = math.prod(map(int, counts))
        self.payloads: Mapping[Instruction, int] = {}
        if is_widened and self.partitioned:
            self.payloads = payloads_before_widening(self.module, self.partitioned)

    def _is_for_cpu(self) -> bool:
        return any(device.platform == "cpu" for device in _compat.devices_of(self._lowered) or ())

    def _compile_with_dump(self) -> jax.stages.Compiled:
        with tempfile.TemporaryDirectory() as folder:
            options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
            compiled = _compat.compile_afresh(self._lowered, options)
            for dump in Path(folder).glob("*after_spmd-partitioning*.txt"):
                self.partitioned = Module(dump.read_text(errors="replace"))
        return compiled

    @cached_property
    def meshes(self) -> list[Mapping[str, int]]:
        """The axis sizes of each mesh that the program uses, those of the arguments first."""
        shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(self._args)]
        shardings += jax.tree.leaves(self._compiled.output_shardings)
        meshes = [s.mesh.shape for s in shardings if isinstance(s, NamedSharding)]
        meshes += [
            {_unescape(name): int(size) for name, size in re.findall(_MLIR_AXIS, declaration)}
            for declaration in re.findall(r"^ *sdy\.mesh @.*", self._stablehlo, re.MULTILINE)
        ]
        distinct = dict.fromkeys(tuple(mesh.items()) for mesh in meshes)
        return [dict(m) for m in distinct if math.prod(n for _, n in m) == self.n_devices]

    @cached_property
    def lowered(self) -> Module:
        """The program before XLA's passes, some of which drop an instruction's name and line."""
        return Module(self._lowered.compiler_ir("hlo").as_hlo_module().to_string())

    @cached_property
    def writes_collectives(self) -> bool:
        return re.search("(replica_groups|source_target_pairs) = ", self._stablehlo) is not None

    def global_operand_shapes(self, target: str) -> list[list[tuple[int, ...]]]:
        """The shapes of the operands at each call of a custom call, before partitioning."""
        calls = re.findall(
            rf'custom_call @"?{re.escape(target)}"?\(.* : \((.*)\) ->', self._stablehlo
        )
        return [
            [
                tuple(map(int, sizes.split("x")[:-1]))
                for sizes in re.findall(r"tensor<((?:\d+x)*)", operands)
            ]
            for operands in calls
        ]


def _unescape(text: str) -> str:
    """Undoes MLIR's escapes: a doubled backslash, and a backslash before a byte in hexadecimal."""
    escaped = text.replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%")
    return unquote(escaped)
