// Widens part of a span of one row, k outermost, so that the kernels which multiply need not know
// types, transposition or alignment. Positions are (0, item, k, row). A word holds one f32, or two
// consecutive bf16, to which FP8 widens exactly.
//
// It also bounds the row. Every product, sum and scaled sum of rows i and j is a multiple of
// 2^-(depth_i + depth_j), and each product is below 2^(height_i + height_j).
//
// To save launches, it also widens the span's scale, and leaves the integer kernel one workgroup, which
// hands on the baton if there is nothing to repair.

struct Args { pitch: u32 }

fn visit(first: vec4u, count: vec4u) {
    let encoding = values_encoding();
    let view = packed_view();
    var index = block_offset_of(view, first);
    // 1 if an earlier launch wrote the first word's low half.
    var half = (first.z + view.phase.z) & (view.repeats.z - 1u);
    var word = select(0u, atomicLoad(&packed_words[index]), half == 1u);
    var smallest = MAGNITUDE;
    var largest = 0u;
    for (var k = 0u; k < count.z; index += params.args.pitch) {
        for (; half < view.repeats.z && k < count.z; half++) {
            let value = widen(encoding, values_at(first + vec4u(0u, 0u, k, 0u)));
            word |= value >> (16u * (view.repeats.z - 1u - half));
            smallest = min(smallest, select(value & MAGNITUDE, MAGNITUDE, is_zero(value)));
            largest = max(largest, value & MAGNITUDE);
            k++;
        }
        atomicStore(&packed_words[index], word);
        word = 0u;
        half = 0u;
    }

    if all(first == vec4u()) {
        for (var axis = 0u; axis < 3u; axis++) {
            atomicStore(&integer_groups_words[axis], 1u);
        }
    }
    let wide_scale = widen_scale(scale_encoding(), scale_of_block(first));
    atomicStore(&spread_scale_words[block_offset_of(spread_scale_view(), first)], wide_scale);

    let scale = i32(exponent_field(wide_scale)) - 127;
    let last_bit = i32(exponent_field(smallest)) - 127 - i32(encoding.fraction_bits);
    // Zeros add nothing, however tiny their scale, so padding stays on the fast path.
    let depth = select(max(-last_bit, 0) + max(-scale, 0), 0, largest == 0u);
    let height = max(i32(exponent_field(largest)) - 126, 0) + max(scale + 1, 0);
    let row = offset_of(bounds_view(), first);
    atomicMax(&bounds_words[row], u32(depth));
    atomicMax(&bounds_words[row + params.args.pitch], u32(height));
}
