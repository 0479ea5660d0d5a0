// Finds the lowest row with a bad target. Unless the mode is 0, it then records that row, with the mode
// as the kind of fault, if no earlier fault is waiting. With several workgroups, a launch in mode 0 must
// have come first.

const INVOCATIONS = WORKGROUP_SIZE;

fn run(group: vec3u, local: u32) {
    let first = (run_index(group, local) * params.run).z;
    // A row, inverted, so that a cleared status means none.
    var key = 0u;
    for (var index = 0u; index < params.run.z; index++) {
        let row = min(first + index, params.extent.z - 1u);
        let label = label_at(vec4u(0u, 0u, row, 0u));
        key = max(key, select(~(params.origin.z + row), 0u, is_ignored(label) | is_class(label)));
    }
    let status = status_view().base;
    if key != 0u {
        atomicMax(&status_words[status + STATUS_CANDIDATE], key);
    }
    storageBarrier();
    if key != 0u && params.args.mode != 0u
        && atomicLoad(&status_words[status + STATUS_CANDIDATE]) == key
        && atomicLoad(&status_words[status + STATUS_KIND]) == 0u {
        let label = label_at(vec4u(0u, 0u, ~key - params.origin.z, 0u));
        atomicStore(&status_words[status + STATUS_KIND], params.args.mode);
        atomicStore(&status_words[status + STATUS_ROW], ~key);
        atomicStore(&status_words[status + STATUS_VALUE], label.x);
        atomicStore(&status_words[status + STATUS_VALUE + 1u], label.y);
        atomicStore(&status_words[status + STATUS_VOCABULARY], params.args.vocabulary);
    }
}
