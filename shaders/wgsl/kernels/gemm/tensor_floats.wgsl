// A span in native floats, for FP8 under a rule that aligns to at most 15 bits. Every step is exact in any
// order, fused or not, so none needs a shield: a product has 8 bits, a term is a whole number of units,
// their sum stays below 2^23, and no value comes near the ends of f32's range.
//
// Infinities and NaN are followed apart, and decide alone. A matrix only serves as four rows.

const TILE_QUADS = 8u;
const INVOCATIONS = TILE_QUADS * TILE_QUADS;
const LONGEST_BLOCK = 32u;

// A block of the workgroup's tile. Each is read twice. It is in fours, so that wgpu checks one index for four.
var<workgroup> staged_a: array<array<array<vec4u, TILE_QUADS>, 4>, LONGEST_BLOCK / 4u>;
var<workgroup> staged_b: array<array<array<vec4u, TILE_QUADS>, 4>, LONGEST_BLOCK / 4u>;
var<workgroup> has_specials: atomic<u32>;

// Four words of each operand.
struct Quads {
    x: vec4u,
    y: vec4u,
}

// Quads past the edge repeat the last one. Their results are never stored.
fn stored_quads(at: vec4u, k: u32) -> Quads {
    let last = vec2u(params.args.pitch_a, params.args.pitch_b) - 4u;
    let index = first_indices(vec4u(at.xy, min(at.zw, last)), k) / 4u;
    return Quads(a[index.x], b[index.y]);
}

// Packing has added zeros, up to a whole block.
fn stage(at: vec4u, start: u32) {
    let own = at.zw / 4u % TILE_QUADS;
    let source = vec4u(at.xy, at.zw + 4u * (own.yy - own));
    var largest = vec4u();
    for (var turn = 0u; turn < params.args.block / TILE_QUADS; turn++) {
        let k = turn * TILE_QUADS + own.x;
        let words = stored_quads(source, start + k);
        staged_a[k / 4u][k % 4u][own.y] = words.x;
        staged_b[k / 4u][k % 4u][own.y] = words.y;
        largest = max(largest, max(words.x, words.y));
    }
    if any(largest >= vec4u(WORD_INFINITY)) {
        atomicStore(&has_specials, 1u);
    }
}

fn staged_quads(at: vec4u, four: u32, k: u32) -> Quads {
    let own = at.zw / 4u % TILE_QUADS;
    return Quads(staged_a[four][k][own.x], staged_b[four][k][own.y]);
}

// The largest sum of two words, for each output.
fn raised(most: array<vec4u, 4>, first: Quads, second: Quads) -> array<vec4u, 4> {
    return array(
        max(max(most[0], first.x.x + first.y), second.x.x + second.y),
        max(max(most[1], first.x.y + first.y), second.x.y + second.y),
        max(max(most[2], first.x.z + first.y), second.x.z + second.y),
        max(max(most[3], first.x.w + first.y), second.x.w + second.y),
    );
}

// One over the block's unit. The limits act only if all is zero, or something is not finite.
fn per_unit(largest: vec4u, c: vec4f) -> vec4f {
    let of_c = vec4i((bitcast<vec4u>(c) & vec4u(INFINITY)) >> vec4u(23u)) - 127;
    let exponent = max(vec4i(largest >> vec4u(21u)) - i32(PRODUCT_BIAS), of_c);
    let binades = i32(params.args.aligned_bits) - clamp(exponent, vec4i(-40), vec4i(80));
    return bitcast<vec4f>((binades + 127) << vec4u(23u));
}

fn add_units(units: mat4x4f, factors: mat4x4f, words: Quads) -> mat4x4f {
    let x = bitcast<vec4f>(words.x << vec4u(16u));
    let y = bitcast<vec4f>(words.y << vec4u(16u));
    return mat4x4f(
        units[0] + trunc(x.x * y * factors[0]),
        units[1] + trunc(x.y * y * factors[1]),
        units[2] + trunc(x.z * y * factors[2]),
        units[3] + trunc(x.w * y * factors[3]),
    );
}

fn block_result(units: vec4f, factor: vec4f) -> vec4f {
    let unit = bitcast<vec4f>(vec4u(254u << 23u) - bitcast<vec4u>(factor));
    return bitcast<vec4f>(bitcast<vec4u>(units * unit) & vec4u(0xFFFFFFFFu << (23u - params.args.result_bits)));
}

// The word that the integer rule has for it, as far as its kind goes.
fn kind_of(words: vec4u) -> vec4u {
    let bits = words << vec4u(16u);
    let magnitude = bits & vec4u(MAGNITUDE);
    let special = select(vec4u(WORD_INFINITY), vec4u(WORD_NAN), magnitude > vec4u(INFINITY));
    return select(min(magnitude, vec4u(1u)), special, magnitude >= vec4u(INFINITY)) | (bits & vec4u(SIGN));
}

// Each column has a byte for each row.
fn infinities_of_quads(words: Quads) -> vec4u {
    let x = kind_of(words.x);
    let y = kind_of(words.y);
    return infinities_of_products(x.x, y) | (infinities_of_products(x.y, y) << vec4u(8u))
        | (infinities_of_products(x.z, y) << vec4u(16u)) | (infinities_of_products(x.w, y) << vec4u(24u));
}

fn span_result(sums: vec4f, infinities: vec4u) -> vec4u {
    let bits = bitcast<vec4u>(sums);
    let finite = select(bits, vec4u(), (bits & vec4u(MAGNITUDE)) == vec4u());
    return with_infinities(finite, infinities & vec4u(BOTH));
}

fn add_staged_block(c: mat4x4f, at: vec4u) -> mat4x4f {
    var most = array<vec4u, 4>();
    for (var four = 0u; four < params.args.block / 4u; four++) {
        most = raised(most, staged_quads(at, four, 0u), staged_quads(at, four, 1u));
        most = raised(most, staged_quads(at, four, 2u), staged_quads(at, four, 3u));
    }
    let factors = mat4x4f(
        per_unit(most[0], c[0]),
        per_unit(most[1], c[1]),
        per_unit(most[2], c[2]),
        per_unit(most[3], c[3]),
    );
    var units = mat4x4f(
        trunc(c[0] * factors[0]),
        trunc(c[1] * factors[1]),
        trunc(c[2] * factors[2]),
        trunc(c[3] * factors[3]),
    );
    for (var four = 0u; four < params.args.block / 4u; four++) {
        units = add_units(units, factors, staged_quads(at, four, 0u));
        units = add_units(units, factors, staged_quads(at, four, 1u));
        units = add_units(units, factors, staged_quads(at, four, 2u));
        units = add_units(units, factors, staged_quads(at, four, 3u));
    }
    return mat4x4f(
        block_result(units[0], factors[0]),
        block_result(units[1], factors[1]),
        block_result(units[2], factors[2]),
        block_result(units[3], factors[3]),
    );
}

fn sum_span(c: array<vec4u, 4>, at: vec4u, first: u32, end: u32) -> array<vec4u, 4> {
    var infinities = infinities_of(c[0]) | (infinities_of(c[1]) << vec4u(8u))
        | (infinities_of(c[2]) << vec4u(16u)) | (infinities_of(c[3]) << vec4u(24u));
    var sums = mat4x4f(bitcast<vec4f>(c[0]), bitcast<vec4f>(c[1]), bitcast<vec4f>(c[2]), bitcast<vec4f>(c[3]));
    for (var start = first; start < end; start += params.args.block) {
        workgroupBarrier();
        stage(at, start);
        workgroupBarrier();
        sums = add_staged_block(sums, at);
    }
    if atomicLoad(&has_specials) != 0u {
        for (var k = first; k < end; k++) {
            infinities |= infinities_of_quads(stored_quads(at, k));
        }
    }
    return array(
        span_result(sums[0], infinities),
        span_result(sums[1], infinities >> vec4u(8u)),
        span_result(sums[2], infinities >> vec4u(16u)),
        span_result(sums[3], infinities >> vec4u(24u)),
    );
}

// An invocation past the edge has no outputs, but stages its share.
fn run(group: vec3u, local: u32) {
    if local == 0u {
        atomicStore(&has_specials, 0u);
    }
    let corner = 4u * (group.yx * TILE_QUADS + vec2u(local / TILE_QUADS, local % TILE_QUADS));
    let count = min(vec2u(4u), params.extent.zw - min(corner, params.extent.zw));
    visit(vec4u(0u, group.z, corner), vec4u(1u, 1u, select(count.x, 0u, count.y == 0u), count.y));
}
