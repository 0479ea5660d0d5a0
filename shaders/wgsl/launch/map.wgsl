// Gives each invocation one word of `out`.

const INVOCATIONS = WORKGROUP_SIZE;

fn run(group: vec3u, local: u32) {
    write_word(run_index(group, local));
}
