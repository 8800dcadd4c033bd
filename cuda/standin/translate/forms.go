package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// form is a kind of instruction, and the C++ that does it. Its signature is the opcode with
// all its modifiers, and then the shapes of its operands: "ld.global.v2.f32 v2 m".
type form struct{ signature, body string }

// rule gives the body of the forms whose signature it matches. The body may name the pattern's groups.
type rule struct {
	pattern *regexp.Regexp
	body    string
}

// A group is named t for a type, and s for the type of a conversion's source.
var abbreviations = strings.NewReplacer(
	"INT", `(?P<t>[su](?:16|32|64))`,
	"BITS", `(?P<t>b(?:16|32|64))`,
	"FLOAT", `(?P<t>f32|f64)`,
	"ANY", `(?P<t>[bsuf](?P<bits>8|16|32|64))`,
	"ROUNDING", `(?:\.r[nzmp])?(?:\.ftz)?`,
	"FTZ", `(?:\.ftz)?`,
	"SPACE", `(?:\.(?:volatile|relaxed|acquire|release|cta|gpu|sys))*(?:\.(?P<space>global|shared|local|param|const))?`,
	"CACHING", `(?:\.(?:nc|ca|cg|cs|cv|lu|wb|wt|L[12]::\w+))*`,
)

// whole is a rule whose body is written out.
func whole(signature, body string) rule {
	return rule{regexp.MustCompile("^" + abbreviations.Replace(signature) + "$"), body}
}

// lanewise is a rule for an instruction that each lane does by itself. The types are those
// of the result and of the sources, which the expression knows as a, b, c and d.
func lanewise(signature, types, expression string) rule {
	names := strings.Fields(types)
	if !strings.Contains(signature, " ") {
		signature += strings.Repeat(" r", len(names))
	}
	var sources []string
	for i, name := range names[1:] {
		sources = append(sources, fmt.Sprintf("%s %c", name, 'a'+i))
	}
	return whole(signature, fmt.Sprintf("lanewise<%s>(warp, operands, [](%s) { return %s; })",
		strings.Join(names, ", "), strings.Join(sources, ", "), expression))
}

const (
	unary   = "$t $t"
	dyadic  = "$t $t $t"
	ternary = "$t $t $t $t"
)

var integerRules = []rule{
	lanewise(`add\.INT`, dyadic, "a + b"),
	lanewise(`sub\.INT`, dyadic, "a - b"),
	lanewise(`mul\.lo\.INT`, dyadic, "a * b"),
	lanewise(`mul\.hi\.INT`, dyadic, "high_product(a, b)"),
	lanewise(`mul\.wide\.(?P<t>[su](?:16|32))`, "u64 $t $t", "u64(a) * u64(b)"),
	lanewise(`mad\.lo\.INT`, ternary, "a * b + c"),
	lanewise(`mad\.hi\.INT`, ternary, "high_product(a, b) + c"),
	lanewise(`mad\.wide\.(?P<t>[su](?:16|32))`, "u64 $t $t u64", "u64(a) * u64(b) + c"),
	lanewise(`div\.INT`, dyadic, "quotient(a, b)"),
	lanewise(`rem\.INT`, dyadic, "a - quotient(a, b) * b"),
	lanewise(`neg\.INT`, unary, "-a"),
	lanewise(`abs\.INT`, unary, "a < 0 ? -a : a"),
	lanewise(`min\.INT`, dyadic, "a < b ? a : b"),
	lanewise(`max\.INT`, dyadic, "a > b ? a : b"),
}

var bitRules = []rule{
	lanewise(`and\.BITS`, dyadic, "a & b"),
	lanewise(`or\.BITS`, dyadic, "a | b"),
	lanewise(`xor\.BITS`, dyadic, "a ^ b"),
	lanewise(`not\.BITS`, unary, "~a"),
	lanewise(`and\.pred`, "pred pred pred", "a & b & 1"),
	lanewise(`or\.pred`, "pred pred pred", "(a | b) & 1"),
	lanewise(`xor\.pred`, "pred pred pred", "(a ^ b) & 1"),
	lanewise(`not\.pred`, "pred pred", "~a & 1"),
	lanewise(`shl\.BITS`, "$t $t u32", "b < 8 * sizeof a ? a << b : 0"),
	lanewise(`shr\.(?:INT|BITS)`, "$t $t u32", "b < 8 * sizeof a ? a >> b : a < 0 ? -1 : 0"),
	lanewise(`shf\.l\.wrap\.b32`, "b32 b32 b32 u32", "(u64(b) << 32 | a) << (c & 31) >> 32"),
	lanewise(`shf\.r\.wrap\.b32`, "b32 b32 b32 u32", "(u64(b) << 32 | a) >> (c & 31)"),
	lanewise(`shf\.l\.clamp\.b32`, "b32 b32 b32 u32", "(u64(b) << 32 | a) << (c < 32 ? c : 32) >> 32"),
	lanewise(`shf\.r\.clamp\.b32`, "b32 b32 b32 u32", "(u64(b) << 32 | a) >> (c < 32 ? c : 32)"),
	lanewise(`popc\.BITS`, "u32 $t", "__builtin_popcountll(a)"),
	lanewise(`clz\.BITS`, "u32 $t", "8 * sizeof a - bit_length(a)"),
	lanewise(`bfind\.(?P<t>u32|u64)`, "u32 $t", "bit_length(a) - 1"),
	lanewise(`bfind\.shiftamt\.(?P<t>u32|u64)`, "u32 $t", "a ? 8 * sizeof a - bit_length(a) : -1"),
	lanewise(`brev\.BITS`, unary, "reversed(a)"),
	lanewise(`bfe\.INT`, "$t $t u8 u8", "extract_bits(a, b, c)"),
	lanewise(`bfi\.BITS`, "$t $t $t u8 u8", "insert_bits(a, b, c, d)"),
	lanewise(`prmt\.b32`, "b32 b32 b32 b32", "permute_bytes(u64(b) << 32 | a, c)"),
	lanewise(`lop3\.b32`, "b32 b32 b32 b32 u8", "look_up_bits(a, b, c, d)"),
}

var floatRules = []rule{
	lanewise(`addROUNDING\.FLOAT`, dyadic, "a + b"),
	lanewise(`subROUNDING\.FLOAT`, dyadic, "a - b"),
	lanewise(`mulROUNDING\.FLOAT`, dyadic, "a * b"),
	lanewise(`divROUNDING\.FLOAT`, dyadic, "a / b"),
	lanewise(`(?:fma|mad)ROUNDING\.FLOAT`, ternary, "fused(a, b, c)"),
	lanewise(`rcpROUNDING\.FLOAT`, unary, "1 / a"),
	lanewise(`sqrtROUNDING\.FLOAT`, unary, "__builtin_sqrt(a)"),
	lanewise(`neg\.FLOAT`, unary, "-a"),
	lanewise(`abs\.FLOAT`, unary, "__builtin_fabs(a)"),
	lanewise(`copysign\.FLOAT`, dyadic, "__builtin_copysign(b, a)"),
	lanewise(`min\.FLOAT`, dyadic, "b != b || precedes(a, b) ? a : b"),
	lanewise(`max\.FLOAT`, dyadic, "b != b || precedes(b, a) ? a : b"),
	lanewise(`min\.NaN\.FLOAT`, dyadic, "a != a || precedes(a, b) ? a : b"),
	lanewise(`max\.NaN\.FLOAT`, dyadic, "a != a || precedes(b, a) ? a : b"),
	lanewise(`div\.(?:approx|full)FTZ\.(?P<t>f32)`, dyadic, "approximate(f64(a) / b)"),
	lanewise(`rcp\.approxFTZ\.FLOAT`, unary, "approximate(1.0 / a)"),
	lanewise(`rsqrt\.approxFTZ\.FLOAT`, unary, "approximate(1 / __builtin_sqrt(a))"),
	lanewise(`ex2\.approxFTZ\.(?P<t>f32)`, unary, "approximate(__builtin_exp2(a))"),
	lanewise(`lg2\.approxFTZ\.(?P<t>f32)`, unary, "approximate(__builtin_log2(a))"),
	lanewise(`(?P<f>sqrt|sin|cos|tanh)\.approxFTZ\.(?P<t>f32)`, unary, "approximate(__builtin_$f(a))"),
}

var comparisonRules = []rule{
	lanewise(`setp\.eqFTZ\.ANY`, "pred $t $t", "a == b"),
	lanewise(`setp\.neFTZ\.ANY`, "pred $t $t", "(a < b) | (a > b)"),
	lanewise(`setp\.l[to]FTZ\.ANY`, "pred $t $t", "a < b"),
	lanewise(`setp\.l[es]FTZ\.ANY`, "pred $t $t", "a <= b"),
	lanewise(`setp\.(?:gt|hi)FTZ\.ANY`, "pred $t $t", "a > b"),
	lanewise(`setp\.(?:ge|hs)FTZ\.ANY`, "pred $t $t", "a >= b"),
	lanewise(`setp\.equFTZ\.FLOAT`, "pred $t $t", "!(a < b) & !(a > b)"),
	lanewise(`setp\.neuFTZ\.FLOAT`, "pred $t $t", "a != b"),
	lanewise(`setp\.ltuFTZ\.FLOAT`, "pred $t $t", "!(a >= b)"),
	lanewise(`setp\.leuFTZ\.FLOAT`, "pred $t $t", "!(a > b)"),
	lanewise(`setp\.gtuFTZ\.FLOAT`, "pred $t $t", "!(a <= b)"),
	lanewise(`setp\.geuFTZ\.FLOAT`, "pred $t $t", "!(a < b)"),
	lanewise(`setp\.numFTZ\.FLOAT`, "pred $t $t", "(a == a) & (b == b)"),
	lanewise(`setp\.nanFTZ\.FLOAT`, "pred $t $t", "(a != a) | (b != b)"),
	lanewise(`testp\.finite\.FLOAT`, "pred $t", "bool(__builtin_isfinite(a))"),
	lanewise(`testp\.infinite\.FLOAT`, "pred $t", "bool(__builtin_isinf(a))"),
	lanewise(`selp\.ANY`, "b$bits b$bits b$bits pred", "c ? a : b"),
}

// An integer that cvt or ld gives may go to a wider register, so it is extended to 64 bits.
var conversionRules = []rule{
	lanewise(`mov\.pred`, "pred pred", "a & 1"),
	lanewise(`mov\.ANY`, "b$bits b$bits", "a"),
	lanewise(`mov\.b32 r v2`, "b32 b16 b16", "b32(b) << 16 | a"),
	lanewise(`mov\.b64 r v2`, "b64 b32 b32", "b64(b) << 32 | a"),
	lanewise(`mov\.b64 r v4`, "b64 b16 b16 b16 b16", "b64(d) << 48 | b64(c) << 32 | b64(b) << 16 | a"),
	whole(`mov\.b(?P<bits>32|64) v(?P<n>[24]) r`, "unpack(warp, operands, $n, $bits / $n)"),
	lanewise(`cvta(?:\.to)?\.(?:global|shared|local|const|param)\.u64`, "u64 u64", "a"),
	lanewise(`cvt\.(?P<t>[su]\d+)\.(?P<s>[su]\d+)`, "u64 $s", "$t(a)"),
	lanewise(`cvt\.sat\.(?P<t>[su]\d+)\.(?P<s>[su]\d+)`, "u64 $s", "saturate<$t>(a)"),
	lanewise(`cvt\.(?P<f>r[nzmp]i)FTZ(?:\.sat)?\.(?P<t>[su]\d+)\.(?P<s>f32|f64)`, "u64 $s", "saturate<$t>($f(a))"),
	lanewise(`cvt\.(?P<f>r[nzmp]i)FTZ\.FLOAT\.(?P<s>f32|f64)`, "$t $s", "$f(a)"),
	lanewise(`cvtROUNDING\.FLOAT\.(?P<s>[su]\d+|f32|f64)`, "$t $s", "a"),
	lanewise(`cvtFTZ\.sat\.(?P<t>f32)\.f32`, unary, "a > 1 ? 1 : a > 0 ? a : 0"),
	lanewise(`cvt\.rn\.(?P<t>b?f16)\.f32`, "b16 f32", "to_$t(a)"),
	lanewise(`cvt\.rn\.(?P<t>b?f16)x2\.f32`, "b32 f32 f32", "b32(to_$t(a)) << 16 | to_$t(b)"),
	lanewise(`cvt\.FLOAT\.(?P<s>b?f16)`, "$t b16", "from_$s(a)"),
}

// Atomics on floats are left out on purpose: their order would change a result's bits from run to run.
var memoryRules = []rule{
	whole(`ld\.param\.ANY r argument`, "load_argument<$t, 1>(warp, operands)"),
	whole(`ld\.param\.v(?P<n>[24])\.ANY v[24] argument`, "load_argument<$t, $n>(warp, operands)"),
	whole(`ldu?SPACECACHING\.ANY (?:r|v1) m`, "load<$t, 1>(warp, operands, in_$space)"),
	whole(`ldu?SPACECACHING\.v(?P<n>[24])\.ANY v[24] m`, "load<$t, $n>(warp, operands, in_$space)"),
	whole(`stSPACECACHING\.ANY m (?:r|v1)`, "store<b$bits, 1>(warp, operands, in_$space)"),
	whole(`stSPACECACHING\.v(?P<n>[24])\.ANY m v[24]`, "store<b$bits, $n>(warp, operands, in_$space)"),
	whole(`atomSPACE\.(?P<f>add|min|max|and|or|xor)\.(?:INT|BITS) r m r`,
		"update<$t>(warp, operands[0], operands + 1, in_$space, combine_$f<$t>)"),
	whole(`redSPACE\.(?P<f>add|min|max|and|or|xor)\.(?:INT|BITS) m r`,
		"update<$t>(warp, DISCARD, operands, in_$space, combine_$f<$t>)"),
	whole(`cp\.asyncCACHING\.shared\.globalCACHING m m r`, "start_copies(warp, operands, operands[4])"),
	whole(`cp\.asyncCACHING\.shared\.globalCACHING m m r r`, "start_copies(warp, operands, operands[5])"),
	whole(`cp\.async\.commit_group`, "commit_copies(warp)"),
	whole(`cp\.async\.wait_group r`, "finish_copies(warp, warp.get<u32>(operands[0], 0))"),
	whole(`cp\.async\.wait_all`, "commit_copies(warp), finish_copies(warp, 0)"),
	whole(`membar\.(?:cta|gl|sys)|fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)`, ""),
}

var warpRules = []rule{
	whole(`bra`, "jump(warp, warp.active, operands[0])"),
	whole(`call`, "call(warp, operands[0], operands[1])"),
	whole(`ret`, "return_from_call(warp, operands[0])"),
	whole(`exit`, "leave(warp)"),
	whole(`trap`, `fault(warp, "a trap")`),
	whole(`(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)? r`, "wait_for_block(warp)"),
	whole(`bar\.warp\.sync r`, "meet_members(warp, operands[0])"),
	whole(`shfl\.sync\.(?P<f>up|down|bfly|idx)\.b32 r\|r r r r r`,
		"shuffle(warp, operands[0], operands[1], operands + 2, Shuffle::$f)"),
	whole(`shfl\.sync\.(?P<f>up|down|bfly|idx)\.b32 r r r r r`,
		"shuffle(warp, operands[0], DISCARD, operands + 1, Shuffle::$f)"),
	whole(`vote\.sync\.(?P<f>all|any|ballot)\.(?:pred|b32) r r r`, "vote(warp, operands, Vote::$f)"),
	whole(`redux\.sync\.(?P<f>add|min|max|and|or|xor)\.(?P<t>[sub]32) r r r`, "reduce<$t>(warp, operands, combine_$f<$t>)"),
	whole(`ldmatrix\.sync\.aligned\.m8n8\.x(?P<n>[124])\.shared\.b16 v[124] m`, "load_matrices(warp, operands, $n, false)"),
	whole(`ldmatrix\.sync\.aligned\.m8n8\.x(?P<n>[124])\.trans\.shared\.b16 v[124] m`,
		"load_matrices(warp, operands, $n, true)"),
	whole(`mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(?P<t>b?f16)\.b?f16\.f32 v4 v4 v2 v4`,
		"multiply_tiles(warp, operands, 16, Half::$t)"),
	whole(`mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.(?P<t>b?f16)\.b?f16\.f32 v4 v2 v1 v4`,
		"multiply_tiles(warp, operands, 8, Half::$t)"),
}

var (
	rules = slices.Concat(integerRules, bitRules, floatRules, comparisonRules, conversionRules, memoryRules, warpRules)
	forms = map[string]*form{}

	floatModifiers = regexp.MustCompile(`\.(r[zmp]|ftz)\b`)
)

// formOf returns nil for a signature that no rule matches.
func formOf(signature string) *form {
	if known, ok := forms[signature]; ok {
		return known
	}
	for _, r := range rules {
		match := r.pattern.FindStringSubmatchIndex(signature)
		if match == nil {
			continue
		}
		body := string(r.pattern.ExpandString(nil, r.body, signature, match))
		for _, modifier := range floatModifiers.FindAllStringSubmatch(signature, -1) {
			body = fmt.Sprintf("const FloatMode %[1]s(FloatMode::%[1]s); %s", modifier[1], body)
		}
		forms[signature] = &form{signature, body}
		break
	}
	return forms[signature]
}
