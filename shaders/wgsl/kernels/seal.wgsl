// Ends a submission: puts the baton, as this dispatch will leave it, under its stream's mark where a read finds it.

struct Args { mark: u32 }

const INVOCATIONS = 1u;

fn run(group: vec3u, local: u32) {
    let held = textureLoad(baton, vec2u()).x;
    status[STATUS_BATON] = (held + u32(held == params.ticket)) ^ params.args.mark;
}
