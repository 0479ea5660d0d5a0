//! Whole training runs.

mod backends;
mod command;

/// Small, and yet with ragged blocks, grouped heads, a gate and dropout.
const SMALL: &str = "--hidden 24 --layers 1 --heads 4 --kv-heads 2 --ffn 40 --sequence 13 --batch 3 --activation swiglu --dropout 0.1";
