// Stores each team's total.

fn run(group: vec3u, local: u32) {
    let first = run_index(group, local) * params.run;
    let total = total_0(first, local);
    if leads(first, local) {
        atomicStore(&out_words[block_offset_of(out_view(), first)], total);
    }
}
