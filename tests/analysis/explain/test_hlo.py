"""Forms of HLO that the CPU compiler never prints."""

from types import SimpleNamespace

import pytest

from shardwise.analysis.explain.collectives import collectives_in, measure
from shardwise.analysis.explain.dataflow import Dataflow
from shardwise.analysis.explain.hlo import Instruction, Module
from shardwise.analysis.explain.merged import parts_of

Y = "replica_groups={{0,1,2,3},{4,5,6,7}}"


def read(*lines, computations="", shape="f32[4,6]{1,0:T(8,128)S(1)}"):
    body = "".join(f"  {line}\n" for line in (f"%p = {shape} parameter(0)", *lines))
    module = Module(f"HloModule m\n\n{computations}\nENTRY %main (p: f32[]) -> f32[] {{\n{body}}}")
    return [
        (kind, *measure(kind, found.instruction, 8, [{"x": 2, "y": 4}]))
        for kind, found in collectives_in(module)
    ]


def test_an_asynchronous_pair_counts_once():
    assert read(
        f"%a = (f32[4,6]{{1,0:T(8,128)}}, f32[16,6]{{1,0}}) all-gather-start(%p), {Y}",
        "%b = f32[16,6]{1,0} all-gather-done(%a)",
        "%c = (f32[16,6], f32[16,6], u32[]{:S(2)}, u32[]{:S(2)}) collective-permute-start(%b), "
        "source_target_pairs={{0,4},{4,0}}",
        "%d = f32[16,6] collective-permute-done(%c)",
        f"%e = ((f32[16,6]), f32[4,6]) reduce-scatter-start(f32[16,6]{{1,0:T(8,128)}} %d), {Y}",
        f"ROOT %f = f32[4,6] reduce-scatter-done(%e), {Y}",
    ) == [
        ("all-gather", ("y",), 288),
        ("collective-permute", ("x",), 384),
        ("reduce-scatter", ("y",), 288),
    ]


def test_a_collective_wrapped_in_an_asynchronous_call_counts_once():
    wrapped = (
        "%wrapped (q: f32[4,6]) -> f32[4,6] {\n  %q = f32[4,6] parameter(0)\n"
        f"  ROOT %r = f32[4,6] all-to-all(%q), {Y}\n}}\n"
    )
    assert read(
        "%a = ((f32[4,6]), f32[4,6]) async-start(%p), calls=%wrapped",
        "ROOT %b = f32[4,6] async-done(%a), calls=%wrapped",
        computations=wrapped,
    ) == [("all-to-all", ("y",), 72)]


def fusion(name, instruction):
    return (
        f"%{name} (q: f32[]) -> f32[] {{\n  %q = f32[4,6] parameter(0)\n  ROOT {instruction}\n}}\n"
    )


def test_a_collective_repeated_along_a_chain_of_fusions_counts_once():
    def link(name, chain):
        attributes = f'channel_id=1, {Y}, frontend_attributes={{chain_id="{chain}"}}'
        return fusion(name, f"%r = f32[16,6] all-gather(%q), {attributes}")

    calls = (f"%{name}.1 = f32[16,6] fusion(%p), kind=kCustom, calls=%{name}" for name in "abc")
    found = read(*calls, computations=link("a", 0) + link("b", 0) + link("c", 1))
    assert found == [("all-gather", ("y",), 288)] * 2


def test_an_all_reduce_scatter_fusion_is_a_reduce_scatter():
    assert read(
        "%a = f32[1,6] fusion(%p), kind=kCustom, calls=%all-reduce-scatter.3",
        computations=fusion("all-reduce-scatter.3", f"%r = f32[4,6] all-reduce(%q), {Y}"),
    ) == [("reduce-scatter", ("y",), 72)]


LOOP = """HloModule m

%body (s: (s32[], f32[4])) -> (s32[], f32[4]) {
  %s = (s32[], f32[4]) parameter(0)
  %i = s32[]{:T(128)} get-tuple-element(%s), index=0
  %stride = s32[]{:T(128)} constant(1)
  %next = s32[]{:T(128)} add(%i, %stride)
  %x = f32[4] get-tuple-element(%s), index=1
  %sum = f32[4] all-reduce(%x), replica_groups={}
  ROOT %t = (s32[], f32[4]) tuple(%next, %sum)
}

%test (s: (s32[], f32[4])) -> pred[] {
  %s = (s32[], f32[4]) parameter(0)
  %i = s32[]{:T(128)} get-tuple-element(%s), index=0
  %last = s32[]{:T(128)} constant(7)
  ROOT %lt = pred[]{:T(512)} compare(%i, %last), direction=LT
}

ENTRY %main (x: f32[4]) -> (s32[], f32[4]) {
  %x = f32[4] parameter(0)
  %first = s32[]{:T(128)} constant(2)
  %copy = s32[]{:T(128)} copy(%first)
  %t = (s32[], f32[4]) tuple(%copy, %x)
  ROOT %w = (s32[], f32[4]) while(%t), condition=%test, body=%body
}
"""


@pytest.mark.parametrize(
    ("change", "count"),
    [
        (("", ""), 5),
        (("constant(1)", "constant(3)"), None),
        (("constant(2)", "parameter(1)"), None),
        (("direction=LT", "direction=NE"), None),
    ],
)
def test_a_loop_with_no_stated_length_is_counted_only_if_it_is_plain(change, count):
    [(_, run)] = collectives_in(Module(LOOP.replace(*change)))
    assert (None if run.in_unknown_loop else run.count) == count


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("pred", 8), ("s4", 4), ("f8e4m3fn", 8), ("bf16", 16), ("c64", 64), ("c128", 128)],
)
def test_bytes_follow_the_element_type(dtype, bits):
    [(_, _, size)] = read(f"%a = {dtype}[32] all-gather(%p), {Y}", shape=f"{dtype}[8]{{0}}")
    assert size == 3 * bits


def test_a_permute_of_self_pairs_sends_nothing():
    line = "%a = f32[4,6] collective-permute(%p), source_target_pairs={{0,0},{1,1}}"
    assert read(line) == [("collective-permute", (), 0)]


PAIRS = "{{0,1},{1,2},{2,3},{4,5},{5,6},{6,7}}"


@pytest.mark.parametrize("pairs", [PAIRS, f'"{PAIRS}"'])
def test_a_send_counts_and_its_recv_does_not(pairs):
    to = f"channel_id=1, frontend_attributes={{_xla_send_recv_source_target_pairs={pairs}}}"
    assert read(
        "%t = token[] after-all()",
        f"%a = (f32[4,6]{{1,0}}, u32[], token[]) send(%p, %t), {to}",
        f"%b = token[] send-done(%a), {to}",
        f"%c = (f32[4,6]{{1,0}}, u32[], token[]) recv(%b), {to}",
        f"%d = (f32[4,6]{{1,0}}, token[]) recv-done(%c), {to}",
    ) == [("send", ("y",), 96)]


def test_a_broadcast_passes_its_buffer_on():
    assert read(
        "%a = ((f32[4,6]), f32[4,6]) collective-broadcast-start(%p), "
        "replica_groups={{1,0,2,3},{5,4,6,7}}",
        "%b = f32[4,6] collective-broadcast-done(%a)",
        "%root = s32[1] constant({2})",
        f"%c = f32[4,6] collective-broadcast(%p, %root), {Y}, has_dynamic_root=true",
        "%d = f32[4,6] collective-broadcast(%p), replica_groups=[8,1]<=[8], has_dynamic_root=false",
    ) == [*[("collective-broadcast", ("y",), 96)] * 2, ("collective-broadcast", (), 0)]


def test_a_ragged_all_to_all_counts_only_its_input():
    assert read(
        "%o = f32[16,6] parameter(1)",
        "%i = s64[4] parameter(2)",
        f"%a = f32[16,6]{{1,0:S(7)}} ragged-all-to-all(%p, %o, %i, %i, %i, /*index=5*/%i), {Y}",
    ) == [("ragged-all-to-all", ("y",), 72)]


MERGED = (
    f"(f32[4,6], s8[5]) collective-permute(%p, %q), source_target_pairs={PAIRS}, "
    'metadata={op_name="jit(f)/(a/ppermute:jit(g)/pad)" stack_frame_id=3}'
)
SECOND = 's8[5] get-tuple-element(%m), index=1, metadata={op_name="jit(f)/b" stack_frame_id=7}'


@pytest.mark.parametrize(
    ("lines", "second"),
    [
        ([f"ROOT %m = {MERGED}"], ("jit(f)/jit(g)/pad", 0)),
        ([f"%m = {MERGED}", f"%e = {SECOND}"], ("jit(f)/b", 7)),
        (
            [
                f"%s = {MERGED.replace('permute(', 'permute-start(')}",
                "%m = (f32[4,6], s8[5]) collective-permute-done(%s)",
                f"%e = {SECOND}",
            ],
            ("jit(f)/b", 7),
        ),
        (
            [
                "%s = ((f32[4,6], s8[5]), (f32[4,6], s8[5])) async-start(%p, %q), calls=%wrapped",
                "%m = (f32[4,6], s8[5]) async-done(%s)",
                f"%e = {SECOND}",
            ],
            ("jit(f)/b", 7),
        ),
    ],
    ids=["returned", "used", "asynchronous", "wrapped"],
)
def test_a_merged_permute_comes_apart(lines, second):
    def computation(name, lines):
        lines = ["%p = f32[4,6] parameter(0)", "%q = s8[5] parameter(1)", *lines]
        return f"{name} () -> f32[] {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    text = computation("%wrapped", [f"ROOT %m = {MERGED}"]) + computation("ENTRY %main", lines)
    [(kind, merged)] = collectives_in(Module(text))
    assert measure(kind, merged.instruction, 8, [{"x": 2, "y": 4}]) == (("y",), 101)
    parts = [(part.origin, part.bytes) for part in parts_of(merged)]
    assert parts == [(("jit(f)/a/ppermute", 3), 96), (second, 5)]


def test_a_consumer_is_found_inside_an_asynchronous_fusion():
    module = Module(
        fusion("fused", "%r = f32[4,6] sine(%q)")
        + "ENTRY %main () -> f32[] {\n  %p = f32[1,6] parameter(0)\n"
        f"  %g = f32[4,6] all-gather(%p), {Y}\n"
        "  %s = ((f32[4,6]), f32[4,6], u32[]) fusion-start(%g), kind=kLoop, calls=%fused\n"
        "  ROOT %d = f32[4,6] fusion-done(%s)\n}"
    )
    [(_, gather)] = collectives_in(module)
    assert Dataflow(module).consumer(gather.instruction).opcode == "sine"


def test_what_cannot_be_read_is_kept_as_unknown():
    assert read(
        "%a = f32[4,6] all-reduce(%p), replica_groups=a format to come",
        f"%b = f32[4,6] collective-to-come(%p), {Y}",
        "%c = (f32[4,6], u32[], token[]) send(%p), channel_id=1",
        "%d = (f32[4,6], u32[], token[]) send(%p), channel_id=2, is_host_transfer=true",
    ) == [("all-reduce", None, None), ("collective-to-come", ("y",), None), ("send", None, None)]
    assert read(f"%a = f32[?] all-gather(%p), {Y}", shape="f32[?]") == [
        ("all-gather", ("y",), None)
    ]


@pytest.mark.parametrize(
    ("op_name", "primitive"),
    [("jit(f)/psum", "psum"), ("jit(f)/transpose(jvp(a/reduce_sum))", "reduce_sum"), ("x[0]", "")],
)
def test_the_primitive_is_the_end_of_the_op_name(op_name, primitive):
    instruction = Instruction("a", "f32[]", "add", [], f', metadata={{op_name="{op_name}"}}')
    assert instruction.primitive == primitive


def test_text_that_is_not_a_module_is_refused():
    with pytest.raises(ValueError, match="Cannot read the compiled program"):
        Module("something else")


@pytest.mark.parametrize(("frame", "lines"), [(2, [20, 10]), (3, [20]), (9, [])])
def test_stack_frames_may_dangle_or_form_a_cycle(frame, lines):
    module = Module(
        'HloModule m\n\nFileNames\n1 "caf\\303\\251.py"\n\nFileLocations\n'
        "1 {file_name_id=1 function_name_id=1 line=10}\n"
        "2 {file_name_id=1 function_name_id=1 line=20}\n\nStackFrames\n"
        "1 {file_location_id=1 parent_frame_id=1}\n2 {file_location_id=2 parent_frame_id=2}\n"
        "3 {file_location_id=2 parent_frame_id=4}\n\nENTRY %main () -> f32[] {\n}"
    )
    stack = module.stack(SimpleNamespace(origin=("", frame)))
    assert list(stack) == [("café.py", line) for line in lines]
