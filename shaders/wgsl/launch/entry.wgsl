// The entry point of every kernel but the baselines. Kernels define `run` and `INVOCATIONS`.
//
// A driver may drop work and report nothing, so dispatches hand on a baton: each raises it by one, and
// only from the value that its predecessor leaves. It is a texture, since some kernels need all the
// storage buffers that WebGPU grants.

@group(0) @binding(BATON_BINDING) var baton: texture_storage_2d<r32uint, read_write>;

@compute @workgroup_size(INVOCATIONS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    run(group, local);
    if local == 0u && all(group == params.last_group) {
        let held = textureLoad(baton, vec2u()).x;
        textureStore(baton, vec2u(), vec4u(held + u32(held == params.ticket)));
    }
}
