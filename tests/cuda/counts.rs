//! What a step costs a card, in launches, waits and bytes. None of it needs a real one.

use samebits::nn::{AdamW, AttentionOptions, Generator, LayerOptions, Pass, TransformerLayer};
use samebits::recipe::{
    DelayedScaling, Direction, Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe,
};
use samebits::{Accumulate, DType, Device};
use samebits_backends::cuda::{Cuda, Options, Target, cards};
use samebits_conformance::case::Case;
use samebits_conformance::data::{Data, floats, from_values};
use samebits_core::Random;
use samebits_engine::device::Internals;

use crate::common::command::Folder;
use crate::{EVAL, assert_right, common, emulated};

/// The digest of the weights after two steps, and the launches and waits of the second, by kernel.
fn train(device: &Device, recipe: &Recipe) -> (Vec<String>, Vec<(&'static str, u64)>, u64) {
    let (mut generator, mut optimizer) = (Generator::new(1), AdamW::default());
    let options = LayerOptions::default().params_dtype(DType::Bf16);
    let mut layer = TransformerLayer::new(device, 32, 64, 2, &options, &mut generator).unwrap();
    let x =
        floats(&mut Random::new(2), Data::Bell, DType::Bf16, &[24, 2, 32]).upload(device).unwrap();
    let launches = || device.backend_as::<Cuda>().map(Cuda::launches).unwrap_or_default();
    let (mut counts, mut waits) = (Vec::new(), 0);
    for _ in 0..2 {
        let (before, waited) = (launches(), device.traffic().waits);
        let mut pass = Pass::fp8(recipe.clone()).dropout(&mut generator);
        let (y, saved) = layer.forward(&x, &AttentionOptions::default(), &mut pass).unwrap();
        layer.backward(&saved, &y).unwrap();
        Direction::ALL.iter().for_each(|&it| layer.state().update_scales(recipe, it).unwrap());
        optimizer.step(layer.state()).unwrap();
        let earlier = |variant| before.iter().find(|it| it.0 == variant).map_or(0, |it| it.1);
        counts = Vec::from_iter(
            launches().into_iter().map(|(it, count)| (it.entry, count - earlier(it))),
        );
        waits = device.traffic().waits - waited;
    }
    let state = layer.state().tensors().unwrap();
    (state.values().map(|tensor| tensor.digest().unwrap()).collect(), counts, waits)
}

#[test]
fn a_layers_step_takes_few_launches_and_no_wait() {
    let card = cards().unwrap().into_iter().find(|card| card.target() == Target(90)).unwrap();
    let device = Device::from_backend(Cuda::open(&card, Options::default()).unwrap());
    // Current scaling must take each tensor's amax first.
    for (recipe, most) in [
        (Recipe::from(DelayedScaling::default()), 60),
        (MXFP8BlockScaling::default().into(), 60),
        (Float8BlockScaling::default().into(), 60),
        (Float8CurrentScaling::default().into(), 72),
    ] {
        let recipe = recipe.with_accumulate(Accumulate::Hopper);
        let (digests, counts, waits) = train(&device, &recipe);
        let count = |entry| counts.iter().filter(|it| it.0 == entry).map(|it| it.1).sum::<u64>();
        let total = counts.iter().map(|it| it.1).sum::<u64>();
        println!("{total} launches under {recipe:?}");
        assert!(total <= most, "{recipe:?}: {total} in {counts:?}");
        assert_eq!(waits, 0, "{recipe:?}");
        assert_eq!(
            ["gemm_wgmma", "transpose", "gemm_pack", "adam"].map(count),
            [12, 0, 0, 1],
            "{recipe:?}"
        );
        assert_eq!(digests, train(&common::cpu(), &recipe).0, "{recipe:?}");
    }
}

#[test]
fn a_norm_and_its_quantization_read_their_input_once() {
    let (rows, width, mut random) = (128, 4096, Random::new(3));
    let mut bell = |shape: &[usize]| floats(&mut random, Data::Bell, DType::Bf16, shape);
    let case = Case::new("linear")
        .option("accumulate", Accumulate::Hopper)
        .tensor("x", bell(&[rows, width]))
        .tensor("gamma", bell(&[width]))
        .tensor("beta", bell(&[width]))
        .tensor("weight", bell(&[1, width]))
        .tensor("scale", from_values(DType::F32, &[3], [64f32; 3]))
        .tensor("amax_history", from_values(DType::F32, &[2, 3], [7f32; 6]));
    for recipe in ["delayed", "mxfp8", "block"] {
        let (folder, case) = (Folder::new(), case.clone().option("recipe", recipe));
        case.save(&folder.path("case")).unwrap();
        case.save_results(&folder.path("expected"), &common::run(&case, &common::cpu())).unwrap();
        // The first run may hold trials.
        if recipe == "delayed" {
            assert_right(&folder, &emulated(&folder, "90", &[], EVAL));
            std::fs::remove_file(folder.path("launches")).unwrap();
        }
        assert_right(&folder, &emulated(&folder, "90", &[], EVAL));
        let log = std::fs::read_to_string(folder.path("launches")).unwrap();
        let bytes =
            |line: &str| line.split_once("read=")?.1.split(' ').next()?.parse::<usize>().ok();
        let read: usize =
            log.lines().take_while(|line| !line.starts_with("gemm")).filter_map(bytes).sum();
        let times = read as f64 / (2 * rows * width) as f64;
        println!("{times:.3} times the input under {recipe}");
        assert!((1.0..=1.1).contains(&times), "{recipe}: {times} times the input, in\n{log}");
    }
}
