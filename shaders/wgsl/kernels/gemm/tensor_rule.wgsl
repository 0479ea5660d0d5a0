// Adds a block of products to 4 x 4 sums as a tensor core does. A kernel defines `rows_at` and `cols_at`, which
// give the words of tensor_word.wgsl, and has the chip's row of parameters among its arguments.

// Exponents of products carry the bias of both factors.
const PRODUCT_BIAS = 2u * WORD_BIAS;
// Terms get this many fraction bits before they are shifted into place.
const TERM_BITS = 25u;

// Which infinities a sum has met. Both together, or a NaN, make NaN.
const PLUS_INFINITY = 1u;
const MINUS_INFINITY = 2u;
const BOTH = 3u;

// One row of four outputs, on its way through a block.
struct Sums {
    exponent: vec4u,
    // Magnitudes: those of all terms, and those of the negative ones. Each fits in 32 bits.
    total: vec4u,
    negative: vec4u,
    infinities: vec4u,
}

fn exponents(words: vec4u) -> vec4u {
    return (words >> vec4u(21u)) & vec4u(1023u);
}

fn significands(words: vec4u, fraction_bits: u32) -> vec4u {
    return (words & vec4u(0x1FFFFFu)) >> vec4u(20u - fraction_bits);
}

// Adds terms of TERM_BITS fraction bits, truncated to the block's unit. Signs are in bit 31.
fn add_terms(sums: Sums, magnitudes: vec4u, exponent: vec4u, signs: vec4u) -> Sums {
    let shift = sums.exponent + (TERM_BITS - params.args.aligned_bits) - exponent;
    let terms = magnitudes >> min(shift, vec4u(31u));
    let negative = select(vec4u(0u), terms, signs >= vec4u(SIGN));
    return Sums(sums.exponent, sums.total + terms, sums.negative + negative, sums.infinities);
}

fn add_products(sums: Sums, x: u32, y: vec4u) -> Sums {
    let magnitudes = significands(vec4u(x), TERM_BITS - 10u) * significands(y, 10u);
    return add_terms(sums, magnitudes, exponents(vec4u(x)) + exponents(y), vec4u(x) ^ y);
}

fn infinity_of(signs: vec4u) -> vec4u {
    return select(vec4u(PLUS_INFINITY), vec4u(MINUS_INFINITY), signs >= vec4u(SIGN));
}

fn infinities_of_products(x: u32, y: vec4u) -> vec4u {
    let larger = max(vec4u(x & MAGNITUDE), y & vec4u(MAGNITUDE));
    let smaller = min(vec4u(x & MAGNITUDE), y & vec4u(MAGNITUDE));
    let is_invalid = (larger == vec4u(WORD_NAN)) | (smaller == vec4u(0u));
    let infinities = select(infinity_of(vec4u(x) ^ y), vec4u(BOTH), is_invalid);
    return select(vec4u(0u), infinities, larger >= vec4u(WORD_INFINITY));
}

// A block's sums with c in them, given the largest exponent of its products.
fn begin(c: vec4u, largest: vec4u) -> Sums {
    let magnitude = c & vec4u(MAGNITUDE);
    let field = max(magnitude >> vec4u(23u), vec4u(1u));
    let exponent = select(field + (PRODUCT_BIAS - 127u), vec4u(0u), magnitude == vec4u(0u));
    let least = vec4u(u32(i32(PRODUCT_BIAS) + params.args.min_exponent));
    let special = select(infinity_of(c), vec4u(BOTH), magnitude > vec4u(INFINITY));
    let infinities = select(vec4u(0u), special, magnitude >= vec4u(INFINITY));
    let empty = Sums(max(max(largest, exponent), least), vec4u(0u), vec4u(0u), infinities);
    let significand = magnitude - ((field - 1u) << vec4u(23u));
    return add_terms(empty, significand << vec4u(TERM_BITS - 23u), exponent, c);
}

// The block's result as f32, truncated toward zero.
fn finish(sums: Sums) -> vec4u {
    let positive = sums.total - sums.negative;
    let units = max(positive, sums.negative) - min(positive, sums.negative);
    let zeros = countLeadingZeros(units | vec4u(1u));
    let unit = vec4i(sums.exponent) - i32(PRODUCT_BIAS + params.args.aligned_bits);
    let field = unit + vec4i(31u - zeros) + 127;
    let significand = (units << zeros) >> vec4u(clamp(9 - field, vec4i(8), vec4i(31)));
    let bits = (vec4u(clamp(field, vec4i(1), vec4i(255)) - 1) << vec4u(23u)) + significand;
    let kept = min(bits, vec4u(INFINITY)) & vec4u(0xFFFFFFFFu << (23u - params.args.result_bits));

    let is_zero = (units == vec4u(0u)) | (kept == vec4u(0u)) | (field < vec4i(-22));
    let signs = select(vec4u(0u), vec4u(SIGN), sums.negative > positive);
    let finite = select(kept | signs, vec4u(0u), is_zero);
    let infinite = vec4u(INFINITY) | ((sums.infinities >> vec4u(1u)) << vec4u(31u));
    let special = select(infinite, vec4u(NAN), sums.infinities == vec4u(BOTH));
    return select(special, finite, sums.infinities == vec4u(0u));
}

fn add_block(c: array<vec4u, 4>, at: vec4u, start: u32, end: u32) -> array<vec4u, 4> {
    var largest = array<vec4u, 4>();
    var largest_factor = vec4u(0u);
    for (var k = start; k < end; k++) {
        let x = exponents(rows_at(at, k));
        let y = exponents(cols_at(at, k));
        largest = array(
            max(largest[0], x.x + y),
            max(largest[1], x.y + y),
            max(largest[2], x.z + y),
            max(largest[3], x.w + y),
        );
        largest_factor = max(largest_factor, max(x, y));
    }

    var sums = array(
        begin(c[0], largest[0]),
        begin(c[1], largest[1]),
        begin(c[2], largest[2]),
        begin(c[3], largest[3]),
    );
    for (var k = start; k < end; k++) {
        let x = rows_at(at, k);
        let y = cols_at(at, k);
        sums[0] = add_products(sums[0], x.x, y);
        sums[1] = add_products(sums[1], x.y, y);
        sums[2] = add_products(sums[2], x.z, y);
        sums[3] = add_products(sums[3], x.w, y);
    }

    let has_specials = any(largest_factor == vec4u(WORD_SPECIAL));
    for (var k = select(end, start, has_specials); k < end; k++) {
        let x = rows_at(at, k);
        let y = cols_at(at, k);
        sums[0].infinities |= infinities_of_products(x.x, y);
        sums[1].infinities |= infinities_of_products(x.y, y);
        sums[2].infinities |= infinities_of_products(x.z, y);
        sums[3].infinities |= infinities_of_products(x.w, y);
    }
    return array(finish(sums[0]), finish(sums[1]), finish(sums[2]), finish(sums[3]));
}
