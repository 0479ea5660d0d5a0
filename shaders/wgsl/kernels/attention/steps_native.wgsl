// Steps on the driver's floats, for operands that are in range.

const IS_NATIVE = true;

fn quick_add(a: vec4u, b: vec4u) -> vec4u {
    return bitcast<vec4u>(plus(shield(bitcast<vec4f>(a)), shield(bitcast<vec4f>(b))));
}

fn quick_fma(a: vec4u, b: vec4u, c: vec4u) -> vec4u {
    let x = bitcast<vec4f>(a);
    let y = bitcast<vec4f>(b);
    let z = bitcast<vec4f>(c);
    if DRIVER_FMA {
        return bitcast<vec4u>(shield(fma(x, y, z)));
    }
    return bitcast<vec4u>(fused(shield(x), shield(y), shield(z)));
}

// The same for a product that is exact, so that it does not matter whether the driver fuses.
fn quick_exact_fma(a: vec4u, b: vec4u, c: vec4u) -> vec4u {
    return bitcast<vec4u>(plus(bitcast<vec4f>(a) * bitcast<vec4f>(b), bitcast<vec4f>(c)));
}
