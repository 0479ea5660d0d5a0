// Finds the lowest row with a bad target (mode 0), then records it, with the mode as the kind of
// fault, unless an earlier fault is waiting.

fn visit(at: vec4u, count: vec4u) {
    let label = label_at(at);
    if is_ignored(label) || is_class(label) {
        return;
    }
    // Inverted, so that a cleared status means none.
    let key = ~(params.origin.z + at.z);
    let status = status_view().base;
    if params.args.mode == 0u {
        atomicMax(&status_words[status + STATUS_CANDIDATE], key);
    } else if atomicLoad(&status_words[status + STATUS_CANDIDATE]) == key
        && atomicLoad(&status_words[status + STATUS_KIND]) == 0u {
        atomicStore(&status_words[status + STATUS_KIND], params.args.mode);
        atomicStore(&status_words[status + STATUS_ROW], ~key);
        atomicStore(&status_words[status + STATUS_VALUE], label.x);
        atomicStore(&status_words[status + STATUS_VALUE + 1u], label.y);
        atomicStore(&status_words[status + STATUS_VOCABULARY], params.args.vocabulary);
    }
}
