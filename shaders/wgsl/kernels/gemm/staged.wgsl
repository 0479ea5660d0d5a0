// The tile shape for GPUs: a workgroup copies lines of both operands into its own memory with
// coalesced loads, and every invocation multiplies from there. Pairs are taken apart on the way, once
// for the whole workgroup.

const STAGED_DEPTH = 16u;
const STAGED_LINES = select(STAGED_DEPTH, STAGED_DEPTH / 2u, PAIRED);
const AT_ONCE = INVOCATIONS / TILE_QUADS;

var<workgroup> staged_a: array<array<vec4u, TILE_QUADS>, STAGED_DEPTH>;
var<workgroup> staged_b: array<array<vec4u, TILE_QUADS>, STAGED_DEPTH>;

// The invocation's quad of the line `index` after `first`.
fn stage(place: Place, first: u32, index: u32) {
    let line = value_line(place.item, first + index);
    let quad = place.local % TILE_QUADS;
    let x = a[in_a(line, place.tile.x + quad)];
    let y = b[in_b(line, place.tile.y + quad)];
    if PAIRED {
        staged_a[2u * index][quad] = first_of_pair(x);
        staged_b[2u * index][quad] = first_of_pair(y);
        staged_a[2u * index + 1u][quad] = second_of_pair(x);
        staged_b[2u * index + 1u][quad] = second_of_pair(y);
    } else {
        staged_a[index][quad] = x;
        staged_b[index][quad] = y;
    }
}

fn add_staged(sums: Blocks, k: u32, q: vec4u) -> Blocks {
    return add_line(sums, Line(staged_a[k][q.x], staged_a[k][q.y], staged_b[k][q.z], staged_b[k][q.w]));
}

fn add_four(sums: Blocks, k: u32, q: vec4u) -> Blocks {
    return add_staged(add_staged(add_staged(add_staged(sums, k, q), k + 1u, q), k + 2u, q), k + 3u, q);
}

// Packing has added zeros, up to a whole stage. Little here is a loop, since each round would pay for wgpu's
// checks of its count and of its indices.
fn sum_span(place: Place, start: u32, end: u32) -> Blocks {
    let q = place.quads - place.tile.xxyy;
    let own = place.local / TILE_QUADS % AT_ONCE;
    var sums = Blocks();
    for (var first = start; first < end; first += STAGED_LINES) {
        stage(place, first, own);
        if STAGED_LINES > AT_ONCE {
            stage(place, first, own + AT_ONCE);
        }
        if STAGED_LINES > 2u * AT_ONCE {
            stage(place, first, own + 2u * AT_ONCE);
            stage(place, first, own + 3u * AT_ONCE);
        }
        workgroupBarrier();
        if DRIVER_FMA {
            sums = add_four(add_four(add_four(add_four(sums, 0u, q), 4u, q), 8u, q), 12u, q);
        } else {
            for (var k = 0u; k < STAGED_DEPTH; k++) {
                sums = add_staged(sums, k, q);
            }
        }
        workgroupBarrier();
    }
    return sums;
}
