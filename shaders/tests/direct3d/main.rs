//! Microsoft's two compilers take every kernel, in the HLSL that wgpu would give them.
//! `scripts/compilers.sh` builds `compile.c` and runs this.

#[path = "../common/mod.rs"]
mod common;

use std::fs::{self, File};
use std::process::Command;

use common::{INDEXED_PLACES, storing_to, validated};
use naga::Module;
use naga::back::hlsl::{self, ShaderModel};
use naga::valid::ModuleInfo;
use samebits_shaders::{Kernel, Merge};

/// The text, and the name of its entry point.
fn translated((module, info): (Module, ModuleInfo), model: ShaderModel) -> (String, String) {
    let entry_point = (naga::ShaderStage::Compute, "main");
    // This also drops what the entry point does not use.
    let (module, info) = naga::back::pipeline_constants::process_overrides(
        &module,
        &info,
        Some(entry_point),
        &Default::default(),
    )
    .unwrap();
    // Those of wgpu's DX12 backend, but for the numbers of the registers.
    let options = hlsl::Options {
        shader_model: model,
        special_constants_binding: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: true,
        force_loop_bounding: true,
        ..Default::default()
    };
    let mut text = String::new();
    let mut reflection = hlsl::Writer::new(&mut text, &options, &Default::default())
        .write(&module, &info, None)
        .unwrap();
    (text, reflection.entry_point_names.remove(0).unwrap())
}

/// The compiler for a shader model, and what only that one writes in its bytecode.
fn compiler_for(model: ShaderModel) -> (&'static str, &'static [u8]) {
    if model < ShaderModel::V6_0 {
        ("FXC", b"Microsoft (R) HLSL Shader Compiler")
    } else {
        ("DXC", b"DXIL")
    }
}

/// An error is the compiler's refusal.
fn compile(shader: (Module, ModuleInfo), model: ShaderModel) -> Result<(), String> {
    let ((compiler, mark), (text, entry)) = (compiler_for(model), translated(shader, model));
    let program = |name| std::env::var_os(name).expect("scripts/compilers.sh names the programs");
    // Not pipes, which wine's services would hold open.
    let folder = tempfile::tempdir().unwrap();
    let [source, bytecode, messages] =
        ["source", "bytecode", "messages"].map(|name| folder.path().join(name));
    fs::write(&source, text).unwrap();
    let run = || {
        Command::new(program("SAMEBITS_WINE"))
            .arg(program("SAMEBITS_COMPILE_HLSL"))
            .args([compiler, &format!("cs_{}", model.to_str()), &entry])
            .stdin(File::open(&source).unwrap())
            .stdout(File::create(&bytecode).unwrap())
            .stderr(File::create(&messages).unwrap())
            .status()
            .expect("wine cannot be run")
            .code()
    };
    // Now and then wine itself fails to start, and 1 is its status alone.
    let status = std::iter::repeat_with(run).take(3).find(|&status| status != Some(1)).flatten();
    let messages = String::from_utf8_lossy(&fs::read(&messages).unwrap()).into_owned();
    match status {
        Some(0) => {}
        Some(3) => return Err(messages),
        _ => panic!("{compiler} cannot be used, or has crashed ({status:?}): {messages}"),
    }
    let is_marked = fs::read(bytecode).unwrap().windows(mark.len()).any(|bytes| bytes == mark);
    assert!(is_marked, "the bytecode is not that of {compiler}");
    Ok(())
}

fn assert_all_compile(model: ShaderModel) {
    let mut name = format!("{}, cs_{}", compiler_for(model).0, model.to_str());
    let mut kernels = Kernel::all();
    if let Ok(only) = std::env::var("SAMEBITS_KERNEL") {
        kernels.retain(|(kernel, _)| format!("{kernel:?}") == only);
    }
    // wgpu offers subgroups from shader model 6.
    if model < ShaderModel::V6_0 {
        kernels.retain(|(kernel, _)| kernel.merge() != Some(Merge::Subgroup));
        name += ", which has no subgroups";
    }
    let compiled = kernels.iter().filter(|&&(kernel, form)| {
        compile(validated(kernel, form), model)
            .inspect_err(|error| eprintln!("{name}: {kernel:?}, {form} is refused: {error}"))
            .is_ok()
    });
    let compiled = compiled.count();
    println!("\n{name}: {compiled} of {} kernels compile", kernels.len());
    assert_eq!(compiled, kernels.len(), "{name}");
}

#[test]
fn fxc_compiles_every_kernel_without_subgroups() {
    assert_all_compile(ShaderModel::V5_1);
}

/// `translate.rs` holds every kernel to this list, with no FXC at hand.
#[test]
fn fxc_takes_and_refuses_the_listed_stores() {
    for (place, is_taken) in INDEXED_PLACES {
        match compile(storing_to(place), ShaderModel::V5_1) {
            Ok(()) => assert!(is_taken, "{place}"),
            Err(error) => assert!(!is_taken && error.contains("X3511"), "{place}: {error}"),
        }
    }
}

// wgpu takes the newest shader model that both the card and DXC have.
#[test]
fn dxc_compiles_every_kernel_for_an_old_card() {
    assert_all_compile(ShaderModel::V6_0);
}

#[test]
fn dxc_compiles_every_kernel_for_a_new_card() {
    assert_all_compile(ShaderModel::V6_9);
}
