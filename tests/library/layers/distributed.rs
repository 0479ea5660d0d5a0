//! The partial and combine steps give each rank the bits of one process.

use samebits::nn::{Generator, LayerNormMLP, LayerOptions, Linear, Pass};
use samebits::recipe::{DelayedScaling, Direction, Recipe, combine_amax};
use samebits::{DType, convert};

use super::{bell, digests, doubles, error, every_recipe, update, with};
use crate::common::{cpu, every_backend};

#[test]
fn reduced_amaxes_give_the_scales_of_the_whole_batch() {
    let (device, recipe) = (cpu(), Recipe::from(DelayedScaling::default()));
    let mut whole =
        LayerNormMLP::new(&device, 8, 20, &LayerOptions::default(), &mut Generator::new(1))
            .unwrap();
    let mut ranks = vec![whole.clone(); 3];
    let run = |layer: &mut LayerNormMLP, values: &[f32]| {
        let x = device.tensor(values, &[values.len() / 8, 8]).unwrap();
        let (_, saved) = layer.forward(&x, &mut Pass::fp8(recipe.clone())).unwrap();
        layer.backward(&saved, &x).unwrap();
    };
    for seed in 0..3 {
        let batch: Vec<f32> = bell(&device, seed, DType::F32, &[80]).to_vec().unwrap();
        run(&mut whole, &batch);
        // The last rank gets no rows, and never runs.
        ranks.iter_mut().zip(batch.chunks(56)).for_each(|(rank, rows)| run(rank, rows));
        for &direction in Direction::ALL {
            let parts: Vec<_> = ranks
                .iter_mut()
                .map(|rank| rank.state().partial_amax(direction).unwrap())
                .collect();
            let (reduced, mut alone, mut opted_out) =
                (combine_amax(&parts).unwrap(), ranks[1].clone(), ranks[1].clone());
            ranks.iter_mut().for_each(|rank| {
                rank.state().update_scales_with(&recipe, direction, &reduced).unwrap()
            });
            whole.state().update_scales(&recipe, direction).unwrap();

            let local = with(|recipe: &mut DelayedScaling| recipe.reduce_amax = false).into();
            opted_out.state().update_scales_with(&local, direction, &reduced).unwrap();
            alone.state().update_scales(&recipe, direction).unwrap();
            assert_eq!(digests(opted_out.state()), digests(alone.state()));
        }
        ranks.iter_mut().for_each(|rank| assert_eq!(digests(rank.state()), digests(whole.state())));
    }
}

#[test]
fn sharded_master_weights_give_the_unsharded_bits_on_every_backend() {
    let (outputs, inputs) = (135, 70);
    let cuts = [0, 31, 31, 5003, outputs * inputs];
    for (device, recipe) in
        every_backend().iter().flat_map(|device| every_recipe().map(|recipe| (device, recipe)))
    {
        let options = with(|options: &mut LayerOptions| options.params_dtype = DType::Bf16);
        let mut whole =
            Linear::new(device, inputs, outputs, &options, &mut Generator::new(1)).unwrap();
        let (mut sharded, x) = (whole.clone(), bell(device, 1, DType::Bf16, &[5, inputs]));
        for step in 0..2 {
            let master = bell(device, 10 + step, DType::F32, &[outputs, inputs]);
            whole.state().parameters()[0]
                .1
                .set_value(convert(&master, DType::Bf16).unwrap())
                .unwrap();
            let values = master.to_vec::<f32>().unwrap();
            let shards: Vec<_> = cuts
                .windows(2)
                .map(|cut| {
                    (device.tensor(&values[cut[0]..cut[1]], &[cut[1] - cut[0]]).unwrap(), cut[0])
                })
                .collect();

            let parts: Vec<_> = shards
                .iter()
                .map(|(shard, start)| sharded.partial_weight_amax(&recipe, shard, *start).unwrap())
                .collect();
            let amax = combine_amax(&parts).unwrap();
            let codes: Vec<_> = shards
                .iter()
                .map(|(shard, start)| {
                    sharded.cast_weight_shard(&recipe, shard, *start, &amax).unwrap()
                })
                .collect();
            let gather = |copy: usize| {
                let bytes: Vec<u8> =
                    codes.iter().flat_map(|rank| rank[copy].to_bytes().unwrap()).collect();
                device.tensor(&bytes, &[bytes.len()]).unwrap()
            };
            sharded
                .set_quantized_weight(
                    &recipe,
                    &amax,
                    &(0..codes[0].len()).map(gather).collect::<Vec<_>>(),
                )
                .unwrap();

            let [expected, found] =
                [(&mut whole, true), (&mut sharded, false)].map(|(layer, is_first)| {
                    let (y, saved) = layer
                        .forward(&x, &mut Pass::fp8(recipe.clone()).is_first_microbatch(is_first))
                        .unwrap();
                    let dx = layer.backward(&saved, &y).unwrap();
                    update(layer, &recipe);
                    (
                        y.digest().unwrap(),
                        dx.digest().unwrap(),
                        digests(layer.state()).remove("amax_history_fwd"),
                    )
                });
            assert_eq!(found, expected, "{recipe:?} on {device:?}");
            let [exact, rounded] = [&mut whole, &mut sharded]
                .map(|layer| doubles(&layer.state().tensors().unwrap()["weight"]));
            assert!(error(&rounded, &exact, 0.0) < 0.04, "the parameter is stale");
        }
    }
}
