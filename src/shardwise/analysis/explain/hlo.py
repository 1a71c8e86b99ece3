"""Reads the text of an HLO module, since XLA's Python objects leave out the replica groups."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)?(|, [\w-]+=.*)$")
_NAME = re.compile(r"%([\w.-]+)")
_OPERAND = re.compile(r"%([\w.-]+)(?:#(\d+))?")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([^\]]*)\]")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
# XLA prints the mesh axes of replica groups unescaped, so a name may hold anything but a quote.
_AXIS = re.compile(r"'[^']*'")
_GROUPS_BY_AXIS = re.compile(
    r"replica_groups=mesh\[(?:'[^']*'=\d+,?)+\][^{\n]*\{(?:'[^']*'|[^'}\n])*\}"
)
_CALLED = re.compile(r"\b(?:condition|body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_LOCATION = re.compile(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", re.M)
_FRAME = re.compile(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", re.M)


@dataclass(eq=False, repr=False)
class Instruction:
    """One line of HLO: `%name = shape opcode(operands), attributes`."""

    name: str
    shape: str
    opcode: str
    operands: list["Instruction"]
    attributes: str
    users: list["Instruction"] = field(default_factory=list)
    number: int | None = None  # a parameter's position, or an integer constant's value

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in the attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    @cached_property
    def op_name(self) -> str:
        """JAX's name for the operation that this came from, such as `jit(f)/while/body/psum`."""
        name = self.find(r'\bop_name="((?:[^"\\]|\\.)*)"') or ""
        return re.sub(r"\\(['\"])", r"\1", name)

    @property
    def primitive(self) -> str:
        """The last part of the op name, or "" for a name such as an argument's."""
        last = re.search(r"/.*?([\w.-]+)\W*$", self.op_name)  # transformations add brackets
        return last[1] if last else ""

    @cached_property
    def origin(self) -> tuple[str, int]:
        """The op name and the stack frame, which tell one JAX operation from another."""
        return self.op_name, int(self.find(r"\bstack_frame_id=(\d+)") or 0)

    def frontend_attribute(self, key: str) -> str | None:
        """The value of a frontend attribute."""
        return self.find(rf'[{{,]{key}="([^"]*)"')

    @property
    def is_spmd_generated(self) -> bool:
        """Whether the partitioner marked it as inserted. JAX 0.10 marks nothing."""
        return self.frontend_attribute("is_spmd_generated") is not None

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The shape of its value, or of the first array in a tuple."""
        array = _ARRAY.search(self.shape)
        return tuple(map(int, re.findall(r"\d+", array[2]))) if array else ()

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @cached_property
    def called(self) -> list[str]:
        """The names of the computations that it runs."""
        return _NAME.findall(" ".join(_CALLED.findall(_STRING.sub("", self.attributes))))

    @property
    def bytes(self) -> int:
        """The size of its value. Raises ValueError if the shape does not give one."""
        arrays = _ARRAY.findall(self.shape)
        if not arrays:
            raise ValueError(f"no array in {self.shape}")
        return sum(
            math.ceil(_bits(dtype) * math.prod(int(n) for n in sizes.split(",") if n) / 8)
            for dtype, sizes in arrays
        )


def _element(of: Instruction, index: int) -> Instruction:
    """The `get-tuple-element` that newer dumps shorten to `%tuple#index`."""
    shape = re.findall(r"\w+\[[^\]]*\]", of.shape)[index]
    of.users.append(Instruction("", shape, "get-tuple-element", [of], f", index={index}"))
    return of.users[-1]


def _bits(dtype: str) -> int:
    return 8 if dtype == "pred" else int(re.findall(r"\d+", dtype)[0])


@dataclass(frozen=True)
class Occurrence:
    """An instruction, with one chain of loops, branches and calls that leads to it."""

    instruction: Instruction
    callers: tuple[Instruction, ...]
    count: int
    in_unknown_loop: bool  # in a loop whose trip count is unknown, which `count` leaves out


class Module:
    """The computations of an HLO module, and the Python stacks that made its instructions."""

    def __init__(self, text: str):
        self.computations: dict[str, list[Instruction]] = {}
        self.roots: dict[str, Instruction] = {}
        self._text = text
        self.entry = computation = ""
        known: dict[str, Instruction] = {}
        body: list[Instruction] = []
        for line in _GROUPS_BY_AXIS.sub(_with_numbered_axes, text).split("\n"):
            if match := _COMPUTATION.match(line):
                computation, known, body = match[2], {}, []
                self.computations[computation] = body
                self.entry = computation if match[1] else self.entry
            elif match := _INSTRUCTION.match(line):
                is_root, name, shape, opcode, arguments, attributes = match.groups()
                operands = [
                    _element(known[n], int(index)) if index else known[n]
                    for n, index in _OPERAND.findall(arguments)
                    if n in known
                ]
                known[name] = Instruction(name, shape, opcode, operands, attributes)
                if opcode in ("parameter", "constant") and re.fullmatch(r"-?\d+", arguments):
                    known[name].number = int(arguments)
                if is_root:
                    self.roots[computation] = known[name]
                body.append(known[name])
                for operand in operands:
                    operand.users.append(known[name])
        if not self.entry:
            raise ValueError("Cannot read the compiled program: its text has no entry computation.")
        self.instructions = [i for body in self.computations.values() for i in body]

    def walk(self) -> Iterator[Occurrence]:
        """Every instruction in program order, once for each place that calls its computation."""
        return self._walk(self.entry, (), 1, False)

    def _walk(
        self, computation: str, callers: tuple[Instruction, ...], count: int, in_unknown_loop: bool
    ) -> Iterator[Occurrence]:
        for instruction in self.computations.get(computation, ()):
            yield Occurrence(instruction, callers, count, in_unknown_loop)
            if instruction.opcode.endswith(("-update", "-done")):
                continue  # they name the same computation as their `-start`, and do not rerun it
            for called in instruction.called:
                times = self._call_count(instruction, called)
                yield from self._walk(
                    called,
                    (*callers, instruction),
                    count * (1 if times is None else times),
                    in_unknown_loop or times is None,
                )

    def _call_count(self, caller: Instruction, computation: str) -> int | None:
        if caller.opcode != "while":
            return 1
        condition, body = (caller.find(rf"\b{p}=%([\w.-]+)") or "" for p in ("condition", "body"))
        stated = caller.find(r'"known_trip_count":\{"n":"(\d+)"')
        trips = stated or _counted_loop_trips(
            caller.operands[0], self.roots[condition], self.roots[body]
        )
        return None if trips is None else int(trips) + (computation == condition)

    def stack(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        """The file and line of each Python frame that made the instruction, innermost first."""
        frame = instruction.origin[1]
        while frame in self._frames:
            location, parent = self._frames[frame]
            yield location
            frame = parent if parent < frame else 0

    @cached_property
    def _frames(self) -> dict[int, tuple[tuple[str, int], int]]:
        """Each frame's file and line, and its parent's id."""
        names = self._text.partition("\nFileNames\n")[2].partition("\n\n")[0]
        files = {i: _unescape(name) for i, name in re.findall(r'^(\d+) "(.*)"$', names, re.M)}
        lines = {i: (files[file], int(line)) for i, file, line in _LOCATION.findall(self._text)}
        frames = _FRAME.findall(self._text)
        # XLA prints each parent's id one too high. The first frame has no parent, so its
        # printed parent id is that excess.
        excess = int(frames[0][2]) if frames else 0
        return {int(i): (lines[at], int(parent) - excess) for i, at, parent in frames}


def _counted_loop_trips(start: Instruction, test: Instruction, step: Instruction) -> int | None:
    """The trip count of `for i in range(a, b)`, for a backend that does not state it."""

    def uncopied(value: Instruction) -> Instruction:
        return uncopied(value.operands[0]) if value.opcode in ("copy", "bitcast") else value

    def constant(value: Instruction) -> int | None:
        return uncopied(value).number if uncopied(value).opcode == "constant" else None

    def slot(value: Instruction) -> str | None:
        value = uncopied(value)
        reads_state = (
            value.opcode == "get-tuple-element" and value.operands[0].opcode == "parameter"
        )
        return value.find(r"\bindex=(\d+)") if reads_state else None

    if test.find(r"\bdirection=(\w+)") != "LT" or {start.opcode, step.opcode} != {"tuple"}:
        return None
    counter, last = slot(test.operands[0]), constant(test.operands[1])
    if counter is None or last is None:
        return None
    first, following = constant(start.operands[int(counter)]), uncopied(step.operands[int(counter)])
    terms = {(slot(term), constant(term)) for term in following.operands}
    if first is None or following.opcode != "add" or terms != {(counter, None), (None, 1)}:
        return None
    return max(last - first, 0)


def _with_numbered_axes(groups: re.Match[str]) -> str:
    """Replaces each axis name with a number, so that no name is mistaken for HLO's syntax."""
    names = _AXIS.findall(groups[0])
    return _AXIS.sub(lambda name: f"'{names.index(name[0])}'", groups[0])


def _unescape(text: str) -> str:
    """Undoes the C escapes in which XLA prints the bytes of a UTF-8 string."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
