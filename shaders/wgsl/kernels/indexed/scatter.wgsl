// An invocation owns the rows of one column whose index leaves its remainder by `buckets`. It goes through
// the indices in order, so nothing races and no sum depends on timing. Pitches count words.

struct Args {
    first: u32,
    rows: u32,
    pitch: u32,
    entries: u32,
    index_pitch: u32,
    buckets: u32,
    words: u32,
    adds: u32,
    is_float: u32,
}

fn visit(at: vec4u, count: vec4u) {
    let args = params.args;
    let last = args.words - 1u;
    for (var entry = 0u; entry < args.entries; entry++) {
        let index = indices_offset(at) + entry * args.index_pitch;
        let row = indices_get(index) - args.first;
        let is_own = (row & (args.buckets - 1u)) == params.origin.z + at.z;
        if is_own & (row < args.rows) & (indices_get(index + 1u) == 0u) {
            let taken = source_offset(at) + entry * args.pitch;
            let put = offset_of(out_view(), at) + row * args.pitch;
            let given = vec2u(source_get(taken), source_get(taken + last));
            let old = vec2u(atomicLoad(&out_words[put]), atomicLoad(&out_words[put + last]));
            let sum = select(add_wide(old, given), vec2u(f_add(old.x, given.x)), args.is_float != 0u);
            let updated = select(given, sum, args.adds != 0u);
            // Of a 32-bit element, the second store replaces the first.
            atomicStore(&out_words[put + last], updated.y);
            atomicStore(&out_words[put], updated.x);
        }
    }
}
