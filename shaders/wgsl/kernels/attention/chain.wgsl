// 4 x 4 chains of the `f32` profile.

fn chain(at: vec4u, depth: u32, is_tame: bool) -> array<vec4u, 4> {
    var sums = array<vec4u, 4>();
    if IS_NATIVE && is_tame && !DRIVER_FMA && is_16_bit() {
        for (var k = 0u; k < depth; k++) {
            let x = left_at(at, k);
            let y = right_at(at, k);
            sums = array(
                quick_exact_fma(x.xxxx, y, sums[0]),
                quick_exact_fma(x.yyyy, y, sums[1]),
                quick_exact_fma(x.zzzz, y, sums[2]),
                quick_exact_fma(x.wwww, y, sums[3]),
            );
        }
    } else if IS_NATIVE && is_tame {
        for (var k = 0u; k < depth; k++) {
            let x = left_at(at, k);
            let y = right_at(at, k);
            sums = array(
                quick_fma(x.xxxx, y, sums[0]),
                quick_fma(x.yyyy, y, sums[1]),
                quick_fma(x.zzzz, y, sums[2]),
                quick_fma(x.wwww, y, sums[3]),
            );
        }
    } else {
        for (var step = 0u; step < 4u * depth; step++) {
            let x = finite_left_at(at, step / 4u)[step % 4u];
            let y = right_at(at, step / 4u);
            let c = sums[0];
            let sum = vec4u(soft_fma(x, y.x, c.x), soft_fma(x, y.y, c.y), soft_fma(x, y.z, c.z), soft_fma(x, y.w, c.w));
            sums = array(sums[1], sums[2], sums[3], sum);
        }
    }
    return sums;
}
