//! Describes operands and results to the copy engine of sm_90.

use cudarc::driver::sys::{self, CUtensorMapDataType as Type};
use samebits_core::Result;
use samebits_cuda::gemm::WGMMA_ROW_BYTES;
use samebits_cuda::{Address, TensorMap};

use crate::cuda::Cuda;

/// Matrices that follow each other, and the box that one copy takes from them.
pub(super) struct Boxes {
    pub first: Address,
    /// Of an element.
    pub size: usize,
    /// Columns, rows and matrices.
    pub shape: [usize; 3],
    pub row_bytes: u64,
    pub box_rows: usize,
}

impl Cuda {
    /// In shared memory, a box is under the 128-byte swizzle.
    pub(super) fn tensor_map(&self, boxes: Boxes) -> Result<TensorMap> {
        let element = match boxes.size {
            1 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            _ => Type::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        };
        let shape = boxes.shape.map(|len| len as u64);
        let strides = [boxes.row_bytes, shape[1] * boxes.row_bytes];
        let piece = [WGMMA_ROW_BYTES / boxes.size, boxes.box_rows, 1].map(|len| len as u32);
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the lists have the lengths that a rank of 3 implies, and one map is written. The
        // device address is only recorded.
        self.context.call("describe a matrix", || unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                element,
                3,
                boxes.first.0 as *mut _,
                shape.as_ptr(),
                strides.as_ptr(),
                piece.as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })?;
        Ok(TensorMap(map.opaque))
    }
}
