// The steps of steps_native.wgsl, in integers.

const IS_NATIVE = false;

fn quick_add(a: vec4u, b: vec4u) -> vec4u {
    return slow_fma(a, vec4u(ONE), b);
}

fn quick_fma(a: vec4u, b: vec4u, c: vec4u) -> vec4u {
    return slow_fma(a, b, c);
}

fn quick_exact_fma(a: vec4u, b: vec4u, c: vec4u) -> vec4u {
    return slow_fma(a, b, c);
}
