//! Results that Faizan A. Khattak and Mantas Mikaitis measured on GPUs. Each row is one d = c + a·b.

use safetensors::SafeTensors;
use samebits::Accumulate::{Ada, Hopper};
use samebits::{Accumulate, DType, Device, Format, GemmOptions, gemm};

const ROWS: usize = 5000;

pub struct Measured {
    pub name: &'static str,
    pub chip: Accumulate,
    pub dtype: DType,
    file: Vec<u8>,
}

pub fn files() -> Vec<Measured> {
    let files = [
        ("ada-mma-e4m3", Ada, Format::E4m3.into()),
        ("ada-mma-e5m2", Ada, Format::E5m2.into()),
        ("h100-wgmma-e4m3", Hopper, Format::E4m3.into()),
        ("h100-wgmma-e5m2", Hopper, Format::E5m2.into()),
        ("h100-wmma-bf16", Hopper, DType::Bf16),
        ("h100-wmma-fp16", Hopper, DType::F16),
    ];
    let load = |(name, chip, dtype)| {
        let path = super::vectors(&format!("tensor-cores/{name}.safetensors"));
        Measured { name, chip, dtype, file: std::fs::read(path).unwrap() }
    };
    files.map(load).into()
}

impl Measured {
    /// Runs all rows as the diagonals of one batch of products, `side` to each.
    pub fn assert_matched_by(&self, device: &Device, side: usize) {
        let (name, file) = (self.name, SafeTensors::deserialize(&self.file).unwrap());
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| file.tensor(name).unwrap());
        let &[ROWS, k] = a.shape() else { panic!("{name} has the shape {:?}", a.shape()) };
        let words = |bytes: &[u8]| bytemuck::pod_collect_to_vec::<u8, u32>(bytes);

        let diagonal = |row: usize| row * side + row % side;
        let mut starts = vec![0.0; ROWS * side];
        for (row, c) in words(c.data()).into_iter().enumerate() {
            starts[diagonal(row)] = f32::from_bits(c);
        }
        let starts = device.tensor(&starts, &[ROWS / side, side, side]).unwrap();
        let [a, b] = [&a, &b].map(|x| {
            device.tensor_from_bytes(x.data(), self.dtype, &[ROWS / side, side, k]).unwrap()
        });
        let options = GemmOptions::default().accumulate(self.chip).c(&starts);
        let found = words(&gemm(&a, &b, &options).unwrap().to_bytes().unwrap());
        for (row, measured) in words(d.data()).into_iter().enumerate() {
            assert_eq!(found[diagonal(row)], measured, "{name}, row {row}, on {device:?}");
        }
    }
}
