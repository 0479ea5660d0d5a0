// The tile shape for software adapters, where barriers are dear: operands come straight from memory.

fn add_words(sums: Blocks, w: Line) -> Blocks {
    if !PAIRED {
        return add_line(sums, w);
    }
    let first =
        Line(first_of_pair(w.upper), first_of_pair(w.lower), first_of_pair(w.left), first_of_pair(w.right));
    let second =
        Line(second_of_pair(w.upper), second_of_pair(w.lower), second_of_pair(w.left), second_of_pair(w.right));
    return add_line(add_line(sums, first), second);
}

fn sum_span(place: Place, start: u32, end: u32) -> Blocks {
    let q = place.quads;
    let is_inside = 4u * q.x < params.args.rows;
    var sums = Blocks();
    for (var index = select(end, start, is_inside); index < end; index++) {
        let line = value_line(place.item, index);
        let words =
            Line(a[in_a(line, q.x)], a[in_a(line, q.y)], b[in_b(line, q.z)], b[in_b(line, q.w)]);
        sums = add_words(sums, words);
    }
    return sums;
}
