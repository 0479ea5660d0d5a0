struct Record { list: array<f32, 4> }

@group(0) @binding(0) var<storage, read_write> data: array<vec4f>;
var<private> private_vector: vec4f;
var<workgroup> workgroup_vector: vec4f;

@compute @workgroup_size(1)
fn main() {
    var vector: vec4f;
    var vectors: array<vec4f, 4>;
    var matrix: mat4x4f;
    var record: Record;
    var records: array<Record, 4>;
    workgroup_vector = data[1];
    for (var i = 0u; i < u32(data[0].x); i++) {
        PLACE = data[i].y;
    }
    // Everything is used, so that no compiler drops the store.
    let last = u32(data[0].z);
    data[0] = vector + private_vector + workgroup_vector + vectors[last] + matrix[last]
        + record.list[last] + records[last].list[1];
}
