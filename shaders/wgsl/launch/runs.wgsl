// Runs kernels that define `visit(first, count)`, which handles a small box of positions.

const INVOCATIONS = WORKGROUP_SIZE;

fn run(group: vec3u, local: u32) {
    let first = run_index(group, local) * params.run;
    if all(first < params.extent) {
        visit(first, min(params.run, params.extent - first));
    }
}
