//! `samebits diff` on model folders.

use super::*;

#[test]
fn folders_are_compared_by_value_with_absolute_and_relative_error() {
    let (folder, codes) = (Folder::new(), HostTensor::new(&[0x38u8, 0x40], &[1, 2]));
    let codes = HostTensor { dtype: samebits::Format::E4m3.into(), ..codes };
    let [ids, other_ids] = [[1i64], [2]].map(|id| HostTensor::new(&id, &[1]));
    let (weight, two) = (HostTensor::new(&[3f32, 4.0], &[1, 2]), HostTensor::new(&[2f32], &[]));
    save(
        &folder,
        "a/model.safetensors",
        &[("fc.weight", &weight), ("ids", &ids), ("x", &two), ("y", &two)],
    );
    save(
        &folder,
        "b/model.safetensors",
        &[("fc.weight", &codes), ("fc.weight_scale", &two), ("ids", &other_ids), ("y", &weight)],
    );
    let ran = folder.run("diff a b");
    let elements = "1 of 2 elements differ, first at [0, 0]: 0x40400000 (3.0) against 0x40000000 (2.0), 4194304 ulps";
    let errors = "absolute error at most 1.000e0, relative error 2.000e-1";
    assert_eq!(
        (ran.status, Vec::from_iter(ran.out.lines())),
        (
            1,
            vec![
                &format!("fc.weight: f32 against e4m3; in f32, {elements}; {errors}")[..],
                "ids: 1 of 1 elements differ, first at [0]: 0x0000000000000001 (1) against 0x0000000000000002 (2)",
                "x: only in a",
                "y: f32 [] against f32 [1, 2]",
                &format!("different: 4 of 4 tensors; {errors}"),
            ]
        )
    );
}

#[test]
fn shards_and_layouts_make_no_difference() {
    let folder = model();
    done(&folder, "quantize model -o a --scheme tensor");
    done(&folder, "quantize model -o b --scheme tensor --layout fp8");
    assert_eq!(done(&folder, "diff a b").out, "identical: 7 tensors\n");
    done(&folder, "dequantize a -o back --dtype f32");
    assert!(folder.run("diff a back").out.contains("e4m3 against f32, with the same values"));
    let shard = folder.path(&format!("b/{}", SHARDS[0]));
    let (mut bytes, codes) = (std::fs::read(&shard).unwrap(), 700 * 576);
    // The codes come last in their file, and have several bands.
    let start = bytes.len() - codes;
    bytes[start + 600 * 576 + 5] ^= 1;
    std::fs::write(shard, bytes).unwrap();
    assert!(folder.run("diff a b").out.contains("1 of 403200 elements differ, first at [600, 5]"));
    folder.run("diff a absent").assert_refused(&["absent"]);
}

#[test]
fn further_weights_are_compared_too() {
    let folder = model();
    write(&folder, "model/mm_projector.bin", "one");
    done(&folder, "quantize model -o a --scheme row");
    done(&folder, "quantize model -o b --scheme row");
    done(&folder, "diff a b");
    write(&folder, "b/mm_projector.bin", "one more");
    write(&folder, "b/vae.pt", "");
    let ran = folder.run("diff a b");
    let start = "mm_projector.bin: the files differ\nvae.pt: only in b\ndifferent: ";
    assert!(ran.status == 1 && ran.out.starts_with(start), "{}", ran.out);
}
