"""The primitives of `rules.language`, in LLVM's assembly language."""

from edgemp.compiler.instruction_sets import InstructionSet

# Each primitive is a few instructions. {0}, {1}... are its arguments, {r} its result, and {t} or {t}1 fresh names.
# {L}, {B}, {M} and {S} are the types of lanes, bits, masks and pairs of int16; {Q} is of four int8 for each lane, {E}
# what a pointer points to, and {n} the number of lanes.
_ADDRESS = "{t} = getelementptr inbounds {E}, ptr {0}, i32 {1}; "
_EVERY_LANE = "poison, {B} zeroinitializer"
_WIDENED = _ADDRESS + "{t}1 = load <{n2} x i8>, ptr {t}, align 1; {t}2 = sext <{n2} x i8> {t}1 to {S}; "
_NARROWING_STORE = (
    "{t} = getelementptr inbounds @, ptr {0}, i32 {1}; {t}1 = trunc {B} {2} to <{n} x @>;"
    " store <{n} x @> {t}1, ptr {t}, align 1"
)
_PORTABLE = {
    "read": _ADDRESS + "{r} = load float, ptr {t}",
    "write": _ADDRESS + "store float {2}, ptr {t}",
    "load": _ADDRESS + "{r} = load {L}, ptr {t}, align 4",
    "load_halves": _ADDRESS + "{t}1 = load <{n} x half>, ptr {t}, align 2; {r} = fpext <{n} x half> {t}1 to {L}",
    "load_bytes": _ADDRESS + "{t}1 = load <{n} x i8>, ptr {t}, align 1; {r} = sitofp <{n} x i8> {t}1 to {L}",
    "store": _ADDRESS + "store {L} {2}, ptr {t}, align 4",
    "prefetch": _ADDRESS.replace("inbounds ", "") + "call void @llvm.prefetch.p0(ptr {t}, i32 0, i32 3, i32 1)",
    "offset": "{r} = getelementptr inbounds {E}, ptr {0}, i32 {1}",
    "given": "{r} = icmp ne ptr {0}, null",
    "not": "{r} = xor i1 {0}, true",
    "int": "{r} = fptosi float {0} to i32",
    "float": "{r} = sitofp i32 {0} to float",
    "negate": "{r} = fneg {T} {0}",
    "splat": "{t} = insertelement {L} poison, float {0}, i32 0; {r} = shufflevector {L} {t}, {L} " + _EVERY_LANE,
    "splat_bits": "{t} = insertelement {B} poison, i32 {0}, i32 0; {r} = shufflevector {B} {t}, {B} " + _EVERY_LANE,
    "total": "{r} = call reassoc float @llvm.vector.reduce.fadd.v{n}f32(float -0.0, {L} {0})",
    "first_lane": "{r} = extractelement {L} {0}, i32 0",
    "select": "{r} = select {M} {0}, {L} {1}, {L} {2}",
    "absolute": "{r} = call {L} @llvm.fabs.v{n}f32({L} {0})",
    "reciprocal": "{r} = fdiv {L} splat (float 1.0), {0}",
    "rsqrt": "{t} = call {L} @llvm.sqrt.v{n}f32({L} {0}); {r} = fdiv {L} splat (float 1.0), {t}",
    "fma": "{r} = call {L} @llvm.fmuladd.v{n}f32({L} {0}, {L} {1}, {L} {2})",
    "maximum": "{t} = fcmp ogt {L} {0}, {1}; {r} = select {M} {t}, {L} {0}, {L} {1}",
    "minimum": "{t} = fcmp olt {L} {0}, {1}; {r} = select {M} {t}, {L} {0}, {L} {1}",
    "any_lane": "{t} = bitcast {M} {0} to i{n}; {r} = icmp ne i{n} {t}, 0",
    "as_bits": "{r} = bitcast {L} {0} to {B}",
    "from_bits": "{r} = bitcast {B} {0} to {L}",
    "lane_indices": "{r} = bitcast {B} <{indices}> to {B}",
    "truncate": "{r} = fptosi {L} {0} to {B}",
    "to_lanes": "{r} = sitofp {B} {0} to {L}",
    "is_finite": "{t} = bitcast float {0} to i32; {t}1 = and i32 {t}, u0x7F800000; {r} = icmp ne i32 {t}1, u0x7F800000",
    "flush_denormals": (
        "call void @llvm.x86.sse.stmxcsr(ptr %mode); {r} = load i32, ptr %mode; {t} = or i32 {r}, u0x8040;"
        " store i32 {t}, ptr %mode; call void @llvm.x86.sse.ldmxcsr(ptr %mode)"
    ),
    "restore_denormals": "store i32 {0}, ptr %mode; call void @llvm.x86.sse.ldmxcsr(ptr %mode)",
    "larger_bits": "{r} = call {B} @llvm.umax.v{n}i32({B} {0}, {B} {1})",
    "largest_lane": "{t} = call i32 @llvm.vector.reduce.umax.v{n}i32({B} {0}); {r} = bitcast i32 {t} to float",
    "store_shorts": _NARROWING_STORE.replace("@", "i16"),
    "store_quads": _NARROWING_STORE.replace("@", "i8"),
    "load_operand": _ADDRESS
    + "{t}1 = load <1 x i32>, ptr {t}; {r} = shufflevector <1 x i32> {t}1, <1 x i32> "
    + _EVERY_LANE,
    "load_shorts": _WIDENED + "{r} = bitcast {S} {t}2 to {B}",
    "load_squares": _WIDENED + "{t}3 = mul {S} {t}2, {t}2; {r} = bitcast {S} {t}3 to {B}",
    "load_quads": _ADDRESS + "{r} = load {B}, ptr {t}, align 1",
    "no_totals": "{r} = bitcast {B} zeroinitializer to {B}",
    "from_totals": "{r} = sitofp {B} {0} to {L}",
}
_CASTS = "{t}w = bitcast {B} {1} to @; {t}x = bitcast {B} {2} to @; "
_X86_PAIRS = {8: "@llvm.x86.avx2.pmadd.wd", 16: "@llvm.x86.avx512.pmaddw.d.512"}
_X86_BYTES = {8: "@llvm.x86.avx2.pmadd.ub.sw", 16: "@llvm.x86.avx512.pmaddubs.w.512"}
# Without F16C, LLVM would call a library. A subnormal float16 is the smaller of these two readings.
_HALVES_BY_BITS = _ADDRESS + (
    "{t}1 = load <{n} x i16>, ptr {t}, align 2; {t}2 = sext <{n} x i16> {t}1 to {B};"
    " {t}3 = and {B} {t}2, splat (i32 32767); {t}4 = shl {B} {t}3, splat (i32 13);"
    " {t}5 = add {B} {t}4, splat (i32 u0x38000000); {t}6 = bitcast {B} {t}5 to {L};"
    " {t}7 = call {L} @llvm.fmuladd.v{n}f32({L} {t}6, {L} splat (float 2.0), {L} splat (float 0xBF10000000000000));"
    " {t}8 = fcmp olt {L} {t}7, {t}6; {t}9 = select {M} {t}8, {L} {t}7, {L} {t}6; {t}s = bitcast {B} {t}2 to {L};"
    " {r} = call {L} @llvm.copysign.v{n}f32({L} {t}9, {L} {t}s)"
)


def primitives(isa: InstructionSet) -> dict[str, str]:
    """Each one's instructions, which semicolons part."""
    spellings = _PORTABLE | {"dot_shorts": _dot(isa, 2), "dot_quads": _dot(isa, 4)}
    shorts, quads, bits = _CASTS.replace("@", "{S}"), _CASTS.replace("@", "{Q}"), 32 * isa.lanes
    if isa.name == "vector128":
        spellings["load_halves"] = _HALVES_BY_BITS
    elif isa.x86 and isa.integers.fused:  # LLVM would split the form of the first that does not saturate
        call = "{r} = call {B} @llvm.x86.avx512.%s.%d({B} {0}, {B} {2}, {B} {1})"
        spellings |= {"dot_shorts": call % ("vpdpwssds", bits), "dot_quads": call % ("vpdpbusd", bits)}
    elif isa.x86:
        add_pairs = "{t} = call {B} " + _X86_PAIRS[isa.lanes] + "({S} %s, {S} %s); {r} = add {B} {0}, {t}"
        pairs = "{t}p = call {S} " + _X86_BYTES[isa.lanes] + "({Q} {t}x, {Q} {t}w); "
        spellings["dot_shorts"] = shorts + add_pairs % ("{t}w", "{t}x")
        spellings["dot_quads"] = quads + pairs + add_pairs % ("{t}p", "splat (i16 1)")
    elif isa.integers.fused:
        spellings["dot_quads"] = (
            quads + "{r} = call {B} @llvm.aarch64.neon.sdot.v4i32.v16i8({B} {0}, {Q} {t}w, {Q} {t}x)"
        )
    return spellings


def vector_types(lanes: int) -> dict[str, str]:
    kinds = {"L": (1, "float"), "B": (1, "i32"), "M": (1, "i1"), "S": (2, "i16"), "Q": (4, "i8")}
    types = {name: f"<{count * lanes} x {kind}>" for name, (count, kind) in kinds.items()}
    return types | {"n": str(lanes), "n2": str(2 * lanes), "indices": _listed(range(lanes))}


def _dot(isa: InstructionSet, depth: int) -> str:
    """Term by term, on any processor."""
    lanes, kind, part = isa.lanes, "{S}" if depth == 2 else "{Q}", f"<{{n}} x i{32 // depth}>"
    lines = [_CASTS.replace("@", kind) + "{t}sum0 = bitcast {B} {0} to {B}"]
    for k in range(depth):
        own = range(k, depth * lanes, depth)
        weights = range(k * lanes, (k + 1) * lanes) if isa.integers.planar and depth == 2 else own
        for name, places in (("w", weights), ("x", own)):
            lines.append(f"{{t}}{name}{k} = shufflevector {kind} {{t}}{name}, {kind} poison, {{B}} <{_listed(places)}>")
            lines.append(f"{{t}}{name}{k}.wide = sext {part} {{t}}{name}{k} to {{B}}")
        lines.append(f"{{t}}term{k} = mul {{B}} {{t}}w{k}.wide, {{t}}x{k}.wide")
        lines.append(f"{{t}}sum{k + 1} = add {{B}} {{t}}sum{k}, {{t}}term{k}")
    return "; ".join([*lines, f"{{r}} = bitcast {{B}} {{t}}sum{depth} to {{B}}"])


def _listed(numbers: range) -> str:
    return ", ".join(f"i32 {number}" for number in numbers)
