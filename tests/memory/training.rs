//! A run's memory does not grow.

use std::sync::atomic::Ordering;

use samebits::Device;
use samebits_engine::train::{Config, RecipeName, Text, Trainer};

use crate::heap::{self, LIVE_BYTES};

#[test]
fn the_heap_is_flat_over_a_thousand_steps() {
    heap::alone_on_one_thread(train);
}

fn train() {
    for recipe in RecipeName::ALL {
        let settings = [
            ("recipe", &*recipe.to_string()),
            ("hidden", "16"),
            ("layers", "1"),
            ("sequence", "16"),
            ("batch", "8"),
            ("dropout", "0.1"),
        ];
        let config =
            Config::parse(&settings.map(|(name, value)| (name.into(), value.into())).into())
                .unwrap();
        let mut trainer =
            Trainer::new(&Device::open("cpu").unwrap(), config, Text::generated()).unwrap();
        let mut after = |steps| {
            (0..steps).for_each(|_| drop(trainer.step().unwrap()));
            LIVE_BYTES.load(Ordering::Relaxed)
        };
        let (early, late) = (after(20), after(1000));
        assert!(late < early + 4000, "{recipe}: {early} bytes grew to {late}");
    }
}
