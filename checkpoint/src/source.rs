//! A checkpoint to read: its tensors, with each FP8 one joined to its scales.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::TensorInfo;
use samebits_core::op::{FLOATS, product};
use samebits_core::{Block, DType, Error, Result, Tiling};
use samebits_engine::file::{TensorFile, dtype_of};
use samebits_engine::{Device, Quantized, Tensor, convert, dequantize};

use super::config::{self, Config};
use super::scales::Joiner;
use super::{Kind, shards};

#[derive(Debug, Clone)]
pub(super) struct Stored {
    pub file: usize,
    pub info: TensorInfo,
}

/// A tensor of the model.
#[derive(Debug, Clone)]
pub struct Weight {
    /// Its name.
    pub name: String,
    /// What it is for.
    pub kind: Kind,
    pub(super) stored: Stored,
    pub(super) scale: Option<(Stored, Block)>,
}

impl Weight {
    pub(super) fn new(name: &str, stored: &Stored) -> Self {
        Self { name: name.into(), kind: Kind::Other, stored: stored.clone(), scale: None }
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.stored.info.shape
    }

    /// Its type as stored, if the engine has it.
    pub fn dtype(&self) -> Option<DType> {
        dtype_of(self.stored.info.dtype)
    }

    /// Whether it is stored as FP8.
    pub fn is_fp8(&self) -> bool {
        matches!(self.dtype(), Some(DType::Fp8(_)))
    }

    /// Its size in its file, without any scales.
    pub fn bytes(&self) -> usize {
        self.stored.info.data_offsets.1 - self.stored.info.data_offsets.0
    }

    pub(super) fn has_values(&self) -> bool {
        self.is_fp8() || self.dtype().is_some_and(|dtype| FLOATS.contains(&dtype))
    }

    pub(super) fn file(&self) -> usize {
        self.stored.file
    }

    pub(super) fn info(&self) -> &TensorInfo {
        &self.stored.info
    }

    /// Leading dimensions flatten into rows.
    pub(super) fn matrix(&self) -> [usize; 2] {
        self.shape().split_last().map_or([1, 1], |(&cols, leading)| [product(leading), cols])
    }

    /// The dimensions before those of each matrix in it.
    pub(super) fn stack(&self) -> &[usize] {
        &self.shape()[..self.shape().len().saturating_sub(2)]
    }

    /// The rows and columns of each matrix in it.
    pub(super) fn item(&self) -> [usize; 2] {
        self.shape().last_chunk().copied().unwrap_or(self.matrix())
    }
}

/// A safetensors file, or a model folder.
#[derive(Debug)]
pub struct Source {
    pub(super) path: PathBuf,
    /// Whether it is a model folder.
    pub is_folder: bool,
    pub(super) files: Vec<(String, TensorFile)>,
    pub(super) index: Option<String>,
    pub(super) config: Config,
    /// By name.
    pub weights: Vec<Weight>,
    /// The scales of activations, which no output has.
    pub dropped: Vec<Weight>,
}

impl Source {
    /// Reads and checks all headers. `block` is that of FP8 weights, if the checkpoint does not tell.
    pub fn open(path: &Path, block: Option<Block>) -> Result<Self> {
        Self::open_unnamed(path, block).map_err(|error| error.in_file(path))
    }

    fn open_unnamed(path: &Path, block: Option<Block>) -> Result<Self> {
        let is_folder = std::fs::metadata(path)?.is_dir();
        let mut config = if is_folder { Config::read(path)? } else { Config::default() };
        let (files, index) = if is_folder {
            let shards = shards::find(path, config.text(config::WEIGHTS))?;
            (Vec::from_iter(shards.open(path)?), shards.index)
        } else {
            (vec![(String::new(), TensorFile::open(path)?)], None)
        };
        files.iter().try_for_each(|(_, file)| config.add_metadata(&file.metadata))?;
        config.ensure_fp8()?;

        let mut all = BTreeMap::new();
        for (file, (file_name, opened)) in files.iter().enumerate() {
            for (name, info) in &opened.entries {
                if let Some(other) = all.insert(name.clone(), Stored { file, info: info.clone() }) {
                    return Err(Error::Malformed(format!(
                        "{name:?} is in both {} and {file_name}",
                        files[other.file].0
                    )));
                }
            }
        }
        let declared = &block.map_or_else(|| config.blocks(), |block| vec![block]);
        let [weights, dropped] =
            Joiner { all: &all, files: &files, config: &config, declared }.join()?;
        let mut source =
            Self { path: path.into(), is_folder, files, index, config, weights, dropped };
        source.assign_kinds();
        Ok(source)
    }

    /// Whether it has a config, from which a loader builds the modules that its tensors must fit.
    pub fn has_loader(&self) -> bool {
        !self.config.model.is_empty()
    }

    /// The file that holds its largest matrix of f32, bf16 or f16, or else any of its files.
    pub fn file_of_largest_matrix(&self) -> PathBuf {
        let matrices = self.weights.iter().filter(|weight| weight.is_matrix() && !weight.is_fp8());
        // Reversed, so that the first name wins a tie.
        let largest = matrices.rev().max_by_key(|weight| product(weight.shape()));
        self.path.join(&self.files[largest.map_or(0, Weight::file)].0)
    }

    pub(super) fn weight(&self, name: &str) -> Option<&Weight> {
        let found = self.weights.binary_search_by_key(&name, |weight| &weight.name);
        found.ok().map(|index| &self.weights[index])
    }

    /// While these are kept, the files of a tensor are not opened anew for each read.
    pub(super) fn keep_open(&self, weight: &Weight) -> Result<Vec<Arc<File>>> {
        let parts =
            [&weight.stored].into_iter().chain(weight.scale.as_ref().map(|(scale, _)| scale));
        parts.map(|stored| self.files[stored.file].1.handle()).collect()
    }

    /// Some of a tensor's bytes.
    pub(super) fn bytes(&self, weight: &Weight, range: Range<usize>) -> Result<Vec<u8>> {
        self.files[weight.stored.file].1.part(&weight.stored.info, range)
    }

    fn rows(
        &self,
        stored: &Stored,
        rows: Range<usize>,
        cols: usize,
        device: &Device,
    ) -> Result<Tensor> {
        let dtype = dtype_of(stored.info.dtype).unwrap_or(DType::U8);
        let bytes = self.files[stored.file]
            .1
            .part(&stored.info, rows.start * cols * dtype.size()..rows.end * cols * dtype.size())?;
        device.tensor_from_bytes(&bytes, dtype, &[rows.len(), cols])
    }

    /// Some rows as they are stored.
    pub(super) fn stored_rows(
        &self,
        weight: &Weight,
        rows: Range<usize>,
        device: &Device,
    ) -> Result<Tensor> {
        self.rows(&weight.stored, rows, weight.matrix()[1], device)
    }

    /// The values of some rows, of which there is at least one. FP8 becomes `dtype`, and others stay.
    pub(super) fn values(
        &self,
        weight: &Weight,
        rows: Range<usize>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let [item_rows, cols] = weight.item();
        let Some((scale, block)) = &weight.scale else {
            let values = self.stored_rows(weight, rows, device)?;
            return if weight.is_fp8() { convert(&values, dtype) } else { Ok(values) };
        };
        let (tiling, mut pieces, mut first) =
            (Tiling::new(*block, item_rows, cols)?, Vec::new(), rows.start);
        // Each piece lies in one matrix, and starts a row of blocks or else stays within one.
        while first < rows.end {
            let (item, row) = (first / item_rows, first % item_rows);
            let (band, skipped) = (row / tiling.block_rows, row % tiling.block_rows);
            let len = (rows.end - first).min(item_rows - row).min(if skipped == 0 {
                usize::MAX
            } else {
                tiling.block_rows - skipped
            });
            let start =
                if product(&scale.info.shape) == 1 { 0 } else { item * tiling.grid_rows + band };
            let scales = self.rows(
                scale,
                start..start + len.div_ceil(tiling.block_rows),
                tiling.grid_cols,
                device,
            )?;
            let scales =
                if scales.dtype() == DType::U8 { scales } else { convert(&scales, DType::F32)? };
            let codes = self.stored_rows(weight, first..first + len, device)?;
            pieces.push(dequantize(
                &Quantized::new(codes, scales, Block::Tile(tiling.block_rows, tiling.block_cols))?,
                dtype,
            )?);
            first += len;
        }
        Tensor::concatenate(&pieces, 0)?.reshape(&[rows.len(), cols])
    }
}
