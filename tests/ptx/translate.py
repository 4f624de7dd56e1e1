"""From the PTX of one kernel to a C function that runs one of its threads up to its next wait.

An instruction that is not known here is an error. The approximate ones are computed exactly.
"""

import re

C_TYPES = {f"{s}{n}": f"{'u' * (s == 'u')}int{n}_t" for s in "su" for n in (8, 16, 32, 64)}
C_TYPES |= {"f32": "float", "f64": "double", "pred": "uint8_t"}
SPECIAL = {
    "%tid.x": "t->number % t->x",
    "%tid.y": "t->number / t->x",
    "%ntid.x": "t->x",
    "%ntid.y": "t->y",
    "%ctaid.x": "t->block",
    "%nctaid.x": "t->blocks",
    "%laneid": "t->number % WARP",
    "board": "0",  # the one array in shared memory
}
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDED = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
PRELUDE = """\
#include "thread.h"
#define WAIT(kind, label) t->waits = kind; t->resume = &&label; return; label:
double fma(double, double, double), sqrt(double), exp2(double), log2(double), fabs(double), copysign(double, double);
double fmin(double, double), fmax(double, double), rint(double), trunc(double), floor(double), ceil(double);
float fmaf(float, float, float), nextafterf(float, float);
static float round_down(double v) { float f = v; return f > v ? nextafterf(f, -__builtin_inff()) : f; }
static float round_in(double v) { return v < 0 ? -round_down(-v) : round_down(v); }
static float from_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent ? (1024 + fraction) * exp2(exponent - 25) : fraction * exp2(-24);
    size = exponent < 31 ? size : fraction ? __builtin_nanf("") : __builtin_inff();
    return bits >> 15 ? -size : size;
}
static uint16_t to_half(float value) {
    double size = fabs(value);
    int exponent = size < exp2(-14) ? -14 : __builtin_ilogb(size);
    int bits = size < 65520 ? (exponent + 14) * 1024 + (int)__builtin_rint(size * exp2(10 - exponent)) : 0x7C00;
    return value != value ? 0x7FFF : bits | (__builtin_signbit(value) ? 0x8000 : 0);
}
static uint64_t insert(uint64_t part, uint64_t whole, int at, int bits) {
    uint64_t mask = (bits < 64 ? (1ull << bits) - 1 : ~0ull) << at;
    return (whole & ~mask) | (part << at & mask);
}
static uint32_t permute(uint64_t bytes, uint32_t choice) {
    uint32_t result = 0;
    for (int k = 0; k < 4; k++, choice >>= 4) {
        int8_t byte = bytes >> 8 * (choice & 7);
        result |= (uint32_t)(uint8_t)(choice & 8 ? byte >> 7 : byte) << 8 * k;
    }
    return result;
}
"""


def _bits(kind):
    return 8 if kind == "pred" else int(kind[1:])


class Translation:
    def __init__(self, ptx):
        self.registers, self.waits = {}, 0
        head, _, body = re.sub(r"//.*", "", ptx).partition(".entry")[2].partition("{")
        self.parameters = head.count(".param")
        body = re.sub(
            r"\{\s*(?=[.\w@])(?![\w%]+,)|(?<=;)\s*\}", " ", body
        )  # the braces of scopes, not those of vectors
        lines = [self._statement(text.strip()) for text in re.split(r"(?<=[;:])", body) if text.strip(" \t\n}\0")]
        self.source = (
            f"{PRELUDE}void kernel(Thread *t) {{\nRegister *r = t->r; char *p;\nif (t->resume) goto *t->resume;\n"
        )
        self.source += "\n".join(lines) + "\nt->waits = DONE; }\n"

    def _slot(self, name):
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"

    def read(self, operand, kind):
        if operand in SPECIAL:
            return f"({SPECIAL[operand]})"
        if re.fullmatch("0[fd][0-9A-F]+", operand):
            return f"(Register){{.u64 = 0x{operand[2:]}}}.{kind}"
        if re.fullmatch(r"-?\d.*", operand):
            number = f"{int(operand.rstrip('U'), 0) % 2**64}ull"
            return f"({number} != 0)" if kind == "pred" else f"({C_TYPES[kind]}){number}"
        return f"!{self.read(operand[1:], kind)}" if operand[0] == "!" else f"{self._slot(operand)}.{kind}"

    def write(self, operand, kind, value):
        """A narrow integer is extended, since a load or a conversion may write a wider register."""
        if operand == "_":
            return ""
        return f"{self._slot(operand)}.{kind if kind[0] == 'f' else 's64'} = ({C_TYPES[kind]})({value});"

    def _statement(self, text):
        if text.endswith(":"):
            return text.replace("$", "") + ";"
        if text.startswith("."):
            return ""
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.]+)\s*(.*);", text, re.S).groups()
        operands = [each.strip() for each in re.findall(r"\s*(\{[^}]*\}|[^,]+)", rest)]
        name, *parts = (re.sub(r"^b(?=\d)", "u", part) for part in opcode.split("."))
        code = getattr(self, f"_{name}", None)
        code = code(parts, *operands) if code else self._arithmetic(name, parts, *operands)
        if "f64" in parts and name not in ("mov", "selp", "ld", "st"):
            code += " t->doubles++;"
        return f"if ({self.read(guard, 'pred')}) {{ {code} }}" if guard else code

    def _arithmetic(self, name, parts, target, *operands):
        kind = result = parts[-1]
        if kind[0] == "s" and "wide" not in parts and "hi" not in parts and name in ("add", "sub", "mul", "mad", "neg"):
            kind = result = "u" + kind[1:]  # the same bits, and C lets these wrap around
        a, b, c = (*(self.read(each, kind) for each in operands), "", "")[:3]
        is_float, bits = kind[0] == "f", _bits(kind)
        if "rm" in parts or "rz" in parts:  # a float32 product is exact in float64
            exact = f"fma({a}, {b}, {c})" if name == "fma" else f"(double){a} {INFIX[name]} {b}"
            assert kind == "f32", parts
            value = f"{'round_down' if 'rm' in parts else 'round_in'}({exact})"
        elif "wide" in parts:
            result = f"{kind[0]}{2 * bits}"
            value = f"({C_TYPES[result]}){a} * {b}" + (f" + {self.read(operands[2], result)}" if c else "")
        elif "hi" in parts:
            value = f"({'unsigned ' * (kind[0] == 'u')}__int128){a} * {b} >> {bits}"
        elif name in ("div", "rem") and not is_float:
            value = f"{b} ? {a} {INFIX[name]} {b} : -1"
        elif name in INFIX:
            value = f"{a} {INFIX[name]} {b}"
        elif name in ("shl", "shr"):
            by, limit = self.read(operands[1], "u32"), f"{a} >> {bits - 1}" if kind[0] == "s" else "0"
            value = f"{by} >= {bits} ? {limit} : {a} {'<<' if name == 'shl' else '>>'} {by}"
        elif name in ("min", "max"):
            value = f"f{name}({a}, {b})" if is_float else f"{a} {'<' if name == 'min' else '>'} {b} ? {a} : {b}"
        else:
            result = "u32" if name in ("popc", "clz") else result
            value = {
                "mad": f"{a} * {b} + {c}",
                "fma": f"{'fmaf' if kind == 'f32' else 'fma'}({a}, {b}, {c})",
                "neg": f"-{a}",
                "not": f"!{a}" if kind == "pred" else f"~{a}",
                "abs": f"fabs({a})" if is_float else f"{a} < 0 ? -{a} : {a}",
                "copysign": f"copysign({b}, {a})",
                "rcp": f"1 / {a}",
                "sqrt": f"sqrt({a})",
                "ex2": f"exp2({a})",
                "lg2": f"log2({a})",
                "popc": f"__builtin_popcountll({a})",
                "clz": f"{a} ? __builtin_clzll({a}) - {64 - bits} : {bits}",
                "prmt": f"permute((uint64_t){b} << 32 | {a}, {c})",
            }[name]
        return self.write(target, result, value)

    def _bfi(self, parts, target, part, whole, at, bits):
        values = self.read(part, parts[0]), self.read(whole, parts[0]), self.read(at, "u32"), self.read(bits, "u32")
        return self.write(target, parts[0], f"insert({', '.join(values)})")

    def _bfe(self, parts, target, whole, at, bits):
        kind, at, bits = parts[0], int(at), int(bits)
        top = f"({C_TYPES[kind]})({self.read(whole, 'u' + kind[1:])} << {_bits(kind) - at - bits})"
        return self.write(target, kind, f"{top} >> {_bits(kind) - bits}")

    def _mov(self, parts, target, source):
        kind = parts[0]
        if "{" not in target + source:
            return self.write(target, kind, self.read(source, kind))
        pieces = re.findall(r"[^\s{},]+", source if "{" in source else target)
        size = _bits(kind) // len(pieces)
        if "{" in source:
            return self.write(
                target,
                kind,
                " | ".join(f"(uint64_t){self.read(each, f'u{size}')} << {size * at}" for at, each in enumerate(pieces)),
            )
        return "".join(
            self.write(each, f"u{size}", f"{self.read(source, kind)} >> {size * at}") for at, each in enumerate(pieces)
        )

    def _selp(self, parts, target, yes, no, test):
        return self.write(
            target, parts[0], f"{self.read(test, 'pred')} ? {self.read(yes, parts[0])} : {self.read(no, parts[0])}"
        )

    def _setp(self, parts, target, left, right):
        test, a, b = parts[0], self.read(left, parts[-1]), self.read(right, parts[-1])
        unordered = f"({a} != {a} || {b} != {b})"
        if test in ("nan", "num"):
            return self.write(target, "pred", "!" * (test == "num") + unordered)
        value = f"{a} {COMPARISONS[test[:2]]} {b}"
        if parts[-1][0] == "f":
            value += f" || {unordered}" if test.endswith("u") else f" && !{unordered}"
        return self.write(target, "pred", value)

    def _cvt(self, parts, target, source):
        to, kind = parts[-2:]
        if to == "f16":
            return self.write(target, "u16", f"to_half({self.read(source, kind)})")
        value = f"from_half({self.read(source, 'u16')})" if kind == "f16" else self.read(source, kind)
        value = f"{ROUNDED[parts[0]]}({value})" if parts[0] in ROUNDED else value
        if kind[0] == "f" and to[0] != "f":  # it saturates, and NaN gives 0
            low, high = (-(2 ** (_bits(to) - 1)), 2 ** (_bits(to) - 1) - 1) if to[0] == "s" else (0, 2 ** _bits(to) - 1)
            value = f"{value} == {value} ? fmin(fmax({value}, {low}.0), {high}.0) : 0"
        return self.write(target, to, f"fmin(fmax({value}, 0), 1)" if "sat" in parts else value)

    def _locate(self, parts, place, count, how):
        base, _, offset = place.strip("[]").partition("+")
        is_shared = {"global": 0, "shared": 1}[parts[0]]
        address = f"{self.read(base, 'u32' if is_shared else 'u64')} + {offset or 0}"
        return f"p = t->locate(t, {is_shared}, {address}, {count * _bits(parts[-1]) // 8}, {how});"

    def _ld(self, parts, target, place):
        kind, targets = parts[-1], re.findall(r"[^\s{},]+", target)
        if parts[0] == "param":
            return self.write(
                target, kind, f"((Register *)t->parameters)[{place.strip('[]').rpartition('_')[2]}].{kind}"
            )
        values = (self.write(each, kind, f"(({C_TYPES[kind]} *)p)[{at}]") for at, each in enumerate(targets))
        if parts[0] == "volatile":  # it may run beside atomics
            return self._locate(parts[1:], place, len(targets), "ATOMIC") + "".join(values)
        return self._locate(parts, place, len(targets), "READ") + "".join(values)

    def _st(self, parts, place, source):
        kind, sources = parts[-1], re.findall(r"[^\s{},]+", source)
        values = (f"(({C_TYPES[kind]} *)p)[{at}] = {self.read(each, kind)};" for at, each in enumerate(sources))
        return self._locate(parts, place, len(sources), "WRITE") + "".join(values)

    def _atom(self, parts, target, place, term):
        kind, cell = parts[-1], f"*({C_TYPES[parts[-1]]} *)p"
        update = f"{cell} {INFIX[parts[1]]}= {self.read(term, kind)};"
        change = f"{{ {C_TYPES[kind]} old = {cell}; {update} {self.write(target, kind, 'old')} }}"
        return self._locate(parts, place, 1, "ATOMIC") + change

    def _bra(self, parts, label):
        return f"goto {label.replace('$', '')};"

    def _ret(self, parts):
        return "t->waits = DONE; return;"

    def _wait(self, kind, mask="0"):
        self.waits += 1
        return f"t->mask = {self.read(mask, 'u32')}; WAIT({kind}, resumed{self.waits});"

    def _bar(self, parts, operand):
        return self._wait("WARP_BARRIER", operand) if parts[0] == "warp" else self._wait("BLOCK_BARRIER")

    def _shfl(self, parts, target, value, lane, clamp, mask):
        assert parts[1] == "idx", parts
        offer = f"t->offered = {self.read(value, 'u32')}; t->source = {self.read(lane, 'u32')};"
        return offer + self._wait("SHUFFLE", mask) + self.write(target.partition("|")[0], "u32", "t->received")

    def _match(self, parts, target, value, mask):
        assert parts[0] == "any", parts
        return (
            f"t->offered = {self.read(value, parts[-1])};"
            + self._wait("MATCH", mask)
            + self.write(target, "u32", "t->received")
        )
