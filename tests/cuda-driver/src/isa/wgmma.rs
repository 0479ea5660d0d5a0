//! Hopper's warpgroup instructions. Each warp computes its own 16 rows of a `wgmma`.

use super::{Decoder, Parsed, mma};
use crate::fault::{Checked, Kind};
use crate::layouts::{
    DESCRIPTOR_BASE, DESCRIPTOR_LAYOUT, DESCRIPTOR_LEADING, DESCRIPTOR_START, DESCRIPTOR_STRIDE,
    SWIZZLES, WGMMA_C, field,
};
use crate::machine::{ALL_LANES, Access, Issue, LANES, Registers, Slot, Value};
use crate::numbers::Format;
use crate::ptx::Role;
use crate::tensor_core::{Adder, MAX_DEPTH, Operand, ROWS, Rows, UNIT_SCALE};

const WARPS: usize = 4;
const MAX_COLUMNS: usize = 256;
const CHUNK: usize = 16;
/// The bytes along K in a row of either operand.
type Row = [u8; 2 * CHUNK];

pub fn warpgroup(d: &mut Decoder) -> Parsed {
    d.needs_specific(90)?;
    d.symbols.kernel.traits.has_wgmma = true;
    let name = d.require_any(&["mma_async", "fence", "commit_group", "wait_group"])?;
    let step: Box<dyn Fn(&mut Issue) + Send + Sync> = match name {
        "mma_async" => return multiply(d),
        "fence" => Box::new(|issue| issue.warp.accumulators.fence()),
        "commit_group" => Box::new(|issue| issue.warp.accumulators.commit()),
        _ => {
            let pending = u32::try_from(d.immediate(0)?).map_err(|_| "a negative group count")?;
            Box::new(move |issue| {
                let completed = issue.warp.accumulators.wait(pending);
                issue.cluster.clocks.complete_wgmma(issue.warp.index, completed);
            })
        }
    };
    d.warp_effect(move |issue| {
        issue.warp.note_warpgroup(issue.line, &[]);
        step(issue);
        Ok(())
    })
}

/// `setmaxnreg`
pub fn set_register_count(d: &mut Decoder) -> Parsed {
    if !d.target.specific {
        return Err("needs an architecture-specific .target, such as sm_90a".into());
    }
    d.require_any(&["inc", "dec"])?;
    d.require("u32")?;
    let count = d.immediate(0)?;
    if !(24..=256).contains(&count) || count % 8 != 0 {
        return Err("the count must be a multiple of 8 from 24 to 256".into());
    }
    d.warp_effect(move |issue| {
        issue.warp.note_warpgroup(issue.line, &[]);
        issue.warp.claimed_registers = count as u32;
        Ok(())
    })
}

struct Wgmma {
    formats: [Format; 2],
    adder: Adder,
    accumulators: Vec<Slot>,
    descriptors: [Slot; 2],
    is_transposed: [bool; 2],
    blanks_transposed: bool,
    keeps_sums: Slot,
}

fn multiply(d: &mut Decoder) -> Parsed {
    let shape = d.take_with(|shape| {
        let (columns, depth) = shape.strip_prefix("m64n")?.split_once('k')?;
        columns.parse::<usize>().ok().zip(depth.parse::<usize>().ok())
    });
    let shape =
        shape.filter(|(columns, _)| (8..=MAX_COLUMNS).contains(columns) && columns % 8 == 0);
    let (columns, depth) = shape.ok_or("expected a shape from m64n8 to m64n256")?;
    let formats = mma::operand_formats(d, depth)?;
    let adder = mma::adder(d, formats[0])?;
    let transposes = if depth == 16 { [d.immediate(6)?, d.immediate(7)?] } else { [0; 2] };
    if (d.immediate(4)?, d.immediate(5)?) != (1, 1) {
        return Err("negated operands are not emulated".into());
    }
    if transposes.iter().any(|flag| !(0..=1).contains(flag)) {
        return Err("a transposition is 0 or 1".into());
    }
    let wgmma = Wgmma {
        formats,
        adder,
        accumulators: d.destinations(0, columns / 2, 32)?,
        descriptors: [d.source(1, 64)?, d.source(2, 64)?],
        is_transposed: transposes.map(|flag| flag == 1),
        blanks_transposed: d.target.config.has_defect("transposes"),
        keeps_sums: d.source(3, 1)?,
    };
    d.role = Role::Wgmma;
    d.warp_effect(move |issue| wgmma.execute(issue))
}

fn uniform<T: Value + PartialEq>(registers: &Registers, slot: Slot) -> Checked<T> {
    let values = registers.view::<T>(slot);
    match (0..LANES).find(|&lane| values.at(lane) != values.at(0)) {
        None => Ok(values.at(0)),
        Some(lane) => {
            Err(Kind::IllegalOperand.at(lane, "a descriptor or predicate differs between lanes"))
        }
    }
}

/// Reads rows of the matrix that a descriptor describes, starting at row `first`.
fn read_rows(
    issue: &mut Issue,
    descriptor: u64,
    is_transposed: bool,
    group: u32,
    first: usize,
    rows: &mut [Row],
) -> Checked {
    let known = DESCRIPTOR_START
        | DESCRIPTOR_LEADING
        | DESCRIPTOR_STRIDE
        | DESCRIPTOR_BASE
        | DESCRIPTOR_LAYOUT;
    if descriptor & (!known | DESCRIPTOR_BASE) != 0 {
        let detail = format!(
            "the descriptor {descriptor:#x} sets reserved bits, or a base offset, which is not emulated"
        );
        return Err(Kind::IllegalOperand.at(0, detail));
    }
    let bytes = |mask| field(descriptor, mask) as u32 * CHUNK as u32;
    let layout =
        SWIZZLES.iter().find(|layout| layout.layout_type == field(descriptor, DESCRIPTOR_LAYOUT));
    let layout = layout.expect("two bits name four layouts");
    let (start, leading, stride) =
        (bytes(DESCRIPTOR_START), bytes(DESCRIPTOR_LEADING), bytes(DESCRIPTOR_STRIDE));
    let mut read = |offset: u32| -> Checked<[u8; CHUNK]> {
        let (access, address) = (Access::WgmmaRead { group }, layout.apply(start + offset));
        Ok(issue.shared(ALL_LANES, access, address.into(), CHUNK as u32)?.as_chunks().0[0])
    };
    if is_transposed {
        let (along_mn, along_k) =
            if layout.leads_along_mn { (leading, stride) } else { (stride, leading) };
        // A chunk has one element of each of eight rows.
        for (byte, eight) in (2 * first as u32..).step_by(CHUNK).zip(rows.chunks_mut(8)) {
            let across = byte / layout.row_bytes * along_mn + byte % layout.row_bytes;
            for k in 0..16 {
                let chunk = read(across + k / 8 * along_k + k % 8 * layout.row_bytes)?;
                for (row, element) in eight.iter_mut().zip(chunk.as_chunks::<2>().0) {
                    row.as_chunks_mut().0[k as usize] = *element;
                }
            }
        }
        return Ok(());
    }
    // Without a swizzle a row is one chunk wide, and the next chunk along K lies elsewhere.
    let step = if layout.row_bytes == CHUNK as u32 { leading } else { CHUNK as u32 };
    for (index, row) in (first as u32..).zip(rows) {
        let offset = index / 8 * stride + index % 8 * layout.row_bytes;
        row.as_chunks_mut().0.copy_from_slice(&[read(offset)?, read(offset + step)?]);
    }
    Ok(())
}

#[inline(always)]
fn codes(format: Format, row: &Row) -> [u16; MAX_DEPTH] {
    if format.bits() == 8 {
        return row.map(u16::from);
    }
    let mut codes = [0; MAX_DEPTH];
    codes
        .iter_mut()
        .zip(row.as_chunks().0)
        .for_each(|(code, &bytes)| *code = u16::from_le_bytes(bytes));
    codes
}

fn survey(format: Format, rows: &[Row]) -> (bool, bool) {
    mma::survey(format, rows.as_flattened().as_chunks().0.iter().copied().map(u32::from_le_bytes))
}

impl Wgmma {
    fn execute(&self, issue: &mut Issue) -> Checked {
        let registers = &issue.warp.registers;
        let descriptors =
            [uniform(registers, self.descriptors[0])?, uniform(registers, self.descriptors[1])?];
        let keeps_sums: bool = uniform(registers, self.keeps_sums)?;
        issue.warp.note_warpgroup(issue.line, &[descriptors[0], descriptors[1], keeps_sums.into()]);
        issue.cluster.counts.wgmma += 1;

        let (columns, warp) = (2 * self.accumulators.len(), issue.warp.in_block % WARPS);
        let group = issue.warp.accumulators.issue(&self.accumulators, columns as u32)?;
        let (mut a, mut b) = ([Row::default(); ROWS], [Row::default(); MAX_COLUMNS]);
        let b = &mut b[..columns];
        for (side, (first, rows)) in
            [(warp * ROWS, &mut a[..]), (0, &mut *b)].into_iter().enumerate()
        {
            read_rows(issue, descriptors[side], self.is_transposed[side], group, first, rows)?;
            if self.is_transposed[side] && self.blanks_transposed {
                rows.fill(Row::default());
            }
        }

        let registers = &mut issue.warp.registers;
        if !keeps_sums {
            self.accumulators.iter().for_each(|&slot| registers.row_mut(slot).fill(0));
        }
        let ((a_is_zero, a_is_finite), (b_is_zero, b_is_finite)) =
            (survey(self.formats[0], &a), survey(self.formats[1], b));
        if (a_is_zero || b_is_zero) && a_is_finite && b_is_finite {
            for &slot in &self.accumulators {
                registers.row_mut(slot).iter_mut().for_each(|sum| *sum = self.adder.pass(*sum));
            }
        } else {
            self.accumulate(registers, warp, &a, b);
        }
        Ok(())
    }

    fn accumulate(&self, registers: &mut Registers, warp: usize, a: &[Row; ROWS], b: &[Row]) {
        let mut a_codes = [[0; ROWS]; MAX_DEPTH];
        for (row, bytes) in a.iter().enumerate() {
            a_codes
                .iter_mut()
                .zip(codes(self.formats[0], bytes))
                .for_each(|(column, code)| column[row] = code);
        }
        let rows = Rows::new(
            self.formats[0],
            &a_codes[..256 / self.formats[0].bits() as usize],
            [UNIT_SCALE; ROWS],
        );
        let layout = &WGMMA_C[warp * LANES..][..LANES];

        let mut tile = [[0; ROWS]; MAX_COLUMNS];
        for (value, &slot) in self.accumulators.iter().enumerate() {
            for (places, &sum) in layout.iter().zip(registers.row(slot)) {
                let (row, column) = places[value];
                tile[column as usize][row as usize % ROWS] = sum;
            }
        }
        for (bytes, sums) in b.iter().zip(&mut tile) {
            let column = Operand {
                format: self.formats[1],
                codes: &codes(self.formats[1], bytes),
                scale: UNIT_SCALE,
            };
            self.adder.accumulate(&rows, &column, sums);
        }
        for (value, &slot) in self.accumulators.iter().enumerate() {
            for (places, sum) in layout.iter().zip(registers.row_mut(slot)) {
                let (row, column) = places[value];
                *sum = tile[column as usize][row as usize % ROWS];
            }
        }
    }
}
