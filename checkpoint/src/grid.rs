//! Which elements each stored scale is for.

use samebits_core::{Block, Error, Result, Tiling, ensure};

/// The block of a matrix whose scales have `shape`. A block that is `declared` settles it. Otherwise exactly
/// one of these must fit: sides that divide the matrix evenly, or a square or a row of a power of two.
pub(super) fn block_of(
    [rows, cols]: [usize; 2],
    shape: &[usize],
    is_e8m0: bool,
    declared: &[Block],
) -> Result<Block> {
    let grid @ [down, across] = match *shape {
        [] | [1] | [1, 1] => return Ok(Block::Tensor),
        [count] | [count, 1] if count == rows => return Ok(Block::Row),
        [count] if count == cols => return Ok(Block::Tile(rows.max(1), 1)),
        // ModelOpt keeps the sides of the blocks, as ones.
        [down, across] | [down, 1, across, 1] => [down, across],
        _ => {
            return Err(Error::Malformed(format!(
                "its scales are {shape:?}, which is no grid over [{rows}, {cols}]"
            )));
        }
    };
    let tiling = |block| Tiling::new(block, rows, cols).ok().filter(|tiling| tiling.grid() == grid);
    let fitting = |blocks: &[Block]| {
        let mut fitting: Vec<_> =
            blocks.iter().filter_map(|&block| Some((tiling(block)?, block))).collect();
        // Sides that reach past the matrix are all alike.
        let sides = |(tiling, _): &(Tiling, Block)| {
            (tiling.block_rows.min(rows), tiling.block_cols.min(cols))
        };
        fitting.sort_by_key(sides);
        fitting.dedup_by_key(|each| sides(each));
        fitting.into_iter().map(|(_, block)| block).collect::<Vec<_>>()
    };
    let listed =
        |blocks: &[Block]| blocks.iter().map(Block::to_string).collect::<Vec<_>>().join(" or ");
    let mut candidates =
        fitting(if declared.is_empty() && is_e8m0 { &[Block::Tile(1, 32)] } else { declared });
    if candidates.is_empty() {
        ensure!(
            declared.is_empty(),
            Malformed,
            "its scales are {shape:?}, which does not fit blocks of {} over [{rows}, {cols}]",
            listed(declared)
        );
        let usual = (4..=8)
            .flat_map(|power| [Block::Tile(1 << power, 1 << power), Block::Tile(1, 1 << power)]);
        let divides =
            down * across > 0 && rows * cols > 0 && rows % down == 0 && cols % across == 0;
        candidates = fitting(
            &usual
                .chain(divides.then(|| Block::Tile(rows / down, cols / across)))
                .collect::<Vec<_>>(),
        );
    }
    match candidates[..] {
        [only] => Ok(only),
        [] => Err(Error::Malformed(format!(
            "its scales are {shape:?}, which no usual block gives over [{rows}, {cols}]; name it with --source-block"
        ))),
        _ => Err(Error::Malformed(format!(
            "its scale grid {shape:?} is ambiguous: over [{rows}, {cols}], blocks could be {}; name one with --source-block",
            listed(&candidates)
        ))),
    }
}
