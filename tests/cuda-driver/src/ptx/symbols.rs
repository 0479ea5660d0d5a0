//! The names in scope inside a kernel. Every operand becomes a register slot, constants included.

use std::collections::HashMap;

use super::lexer::Parsed;
use super::{Kernel, Operand, Use};
use crate::chip::RESERVED_SHARED;
use crate::machine::Slot;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    ClusterShape(usize),
    /// Of the block in its cluster.
    Rank,
    ClusterSize,
    HasClusters,
    Lane,
    Warp,
    /// The lanes below, at and above this one that the mask includes.
    LaneMask([bool; 3]),
    Multiprocessor,
    Multiprocessors,
    DynamicSharedSize,
}

impl Special {
    fn named(name: &str) -> Option<Self> {
        if let Some((vector, axis)) = name.split_once('.') {
            let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
            return match vector {
                "%tid" => Some(Self::Thread(axis)),
                "%ntid" => Some(Self::BlockSize(axis)),
                "%ctaid" => Some(Self::Block(axis)),
                "%nctaid" => Some(Self::GridSize(axis)),
                "%clusterid" => Some(Self::Cluster(axis)),
                "%nclusterid" => Some(Self::Clusters(axis)),
                "%cluster_ctaid" => Some(Self::BlockInCluster(axis)),
                "%cluster_nctaid" => Some(Self::ClusterShape(axis)),
                _ => None,
            };
        }
        Some(match name {
            "%cluster_ctarank" => Self::Rank,
            "%cluster_nctarank" => Self::ClusterSize,
            "%is_explicit_cluster" => Self::HasClusters,
            "%laneid" => Self::Lane,
            "%warpid" => Self::Warp,
            "%lanemask_eq" => Self::LaneMask([false, true, false]),
            "%lanemask_lt" => Self::LaneMask([true, false, false]),
            "%lanemask_le" => Self::LaneMask([true, true, false]),
            "%lanemask_gt" => Self::LaneMask([false, false, true]),
            "%lanemask_ge" => Self::LaneMask([false, true, true]),
            "%smid" => Self::Multiprocessor,
            "%nsmid" => Self::Multiprocessors,
            "%dynamic_smem_size" => Self::DynamicSharedSize,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy)]
pub enum Variable {
    /// Its address in its own state space.
    At(u64),
    /// Takes room only in the kernels that use it.
    Shared {
        alignment: u32,
        size: u32,
    },
    DynamicShared {
        alignment: u32,
    },
}

/// `name`, or `name0` to `name{count - 1}`.
struct Declaration<'a> {
    name: &'a str,
    count: Option<u32>,
    bits: u32,
    first: Slot,
}

/// A slot, and the width in bits of what it holds. Predicates have width 1.
#[derive(Clone, Copy)]
pub struct Register {
    pub slot: Slot,
    pub bits: u32,
}

pub struct Symbols<'a> {
    pub kernel: Kernel,
    pub variables: HashMap<&'a str, Variable>,
    registers: Vec<Declaration<'a>>,
    constants: HashMap<(u64, bool), Slot>,
    dynamic_alignment: u32,
    /// Constants that wait for the address of dynamic shared memory, as indices.
    dynamic_uses: Vec<usize>,
}

impl<'a> Symbols<'a> {
    pub fn new(name: &str, variables: HashMap<&'a str, Variable>) -> Self {
        Self {
            kernel: Kernel { name: name.into(), ..Kernel::default() },
            variables,
            registers: Vec::new(),
            constants: HashMap::new(),
            dynamic_alignment: 16,
            dynamic_uses: Vec::new(),
        }
    }

    pub fn finish(self) -> Kernel {
        let mut kernel = self.kernel;
        let start = kernel.static_shared.next(RESERVED_SHARED, self.dynamic_alignment);
        kernel.dynamic_shared_start = start;
        for index in self.dynamic_uses {
            kernel.constants[index].1 = kernel.constants[index].1.wrapping_add(start);
        }
        kernel
    }

    fn allocate(&mut self, slots: u32) -> Slot {
        self.kernel.slots += slots;
        self.kernel.slots - slots
    }

    /// Room for a value of any width.
    pub fn temporary(&mut self) -> Slot {
        self.allocate(2)
    }

    pub fn declare(&mut self, name: &'a str, count: Option<u32>, bits: u32) {
        let first = self.allocate(count.unwrap_or(1) * bits.div_ceil(32));
        self.registers.push(Declaration { name, count, bits, first });
    }

    /// A mark for `leave_scope`.
    pub fn enter_scope(&self) -> usize {
        self.registers.len()
    }

    pub fn leave_scope(&mut self, mark: usize) {
        self.registers.truncate(mark);
    }

    fn register(&self, name: &str) -> Option<Register> {
        let stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
        let number = name[stem.len()..].parse::<u32>().ok();
        self.registers.iter().rev().find_map(|declared| {
            let index = match declared.count {
                None => (declared.name == name).then_some(0)?,
                Some(count) => number.filter(|&number| number < count && declared.name == stem)?,
            };
            let slot = declared.first + index * declared.bits.div_ceil(32);
            Some(Register { slot, bits: declared.bits })
        })
    }

    fn new_constant(&mut self, value: u64, wide: bool) -> Slot {
        let slot = self.allocate(1 + u32::from(wide));
        self.kernel.constants.push((slot, value as u32));
        if wide {
            self.kernel.constants.push((slot + 1, (value >> 32) as u32));
        }
        slot
    }

    pub fn constant(&mut self, value: u64, bits: u32) -> Slot {
        let key = (value, bits > 32);
        if let Some(&slot) = self.constants.get(&key) {
            return slot;
        }
        let slot = self.new_constant(value, bits > 32);
        self.constants.insert(key, slot);
        slot
    }

    fn variable(&mut self, name: &'a str, offset: i64) -> Option<Slot> {
        let address = match *self.variables.get(name)? {
            Variable::At(address) => address,
            Variable::Shared { alignment, size } => {
                let address =
                    self.kernel.static_shared.add(RESERVED_SHARED, alignment, size).into();
                self.variables.insert(name, Variable::At(address));
                address
            }
            Variable::DynamicShared { alignment } => {
                self.dynamic_alignment = self.dynamic_alignment.max(alignment);
                self.dynamic_uses.push(self.kernel.constants.len());
                return Some(self.new_constant((offset as u32).into(), true));
            }
        };
        Some(self.constant(address.wrapping_add_signed(offset), 64))
    }

    fn special(&mut self, special: Special) -> Slot {
        if let Some(&(slot, _)) = self.kernel.specials.iter().find(|known| known.1 == special) {
            return slot;
        }
        let slot = self.allocate(1);
        self.kernel.specials.push((slot, special));
        slot
    }

    pub fn is_register(&self, name: &str) -> bool {
        self.register(name).is_some()
    }

    /// An operand to read. Whatever has no width of its own takes `bits`.
    pub fn source(&mut self, operand: &Operand<'a>, bits: u32) -> Parsed<Register> {
        let slot = match *operand {
            Operand::Name(name, offset) => {
                if let Some(register) = self.register(name).filter(|_| offset == 0) {
                    self.kernel.operands.push(Use { slot: register.slot, written: false });
                    return Ok(register);
                }
                if let Some(special) = Special::named(name) {
                    let bits = if special == Special::HasClusters { 1 } else { 32 };
                    return Ok(Register { slot: self.special(special), bits });
                }
                match name {
                    "WARP_SZ" => self.constant(32, bits),
                    _ => {
                        self.variable(name, offset).ok_or_else(|| format!("unknown name {name}"))?
                    }
                }
            }
            Operand::Integer(value) => self.constant(value as u64, bits),
            Operand::F32(value) if bits == 64 => {
                self.constant(f64::from(f32::from_bits(value)).to_bits(), 64)
            }
            Operand::F32(value) => self.constant(value.into(), bits),
            Operand::F64(value) if bits == 64 => self.constant(value, 64),
            Operand::F64(value) => {
                self.constant((f64::from_bits(value) as f32).to_bits().into(), bits)
            }
            _ => return Err("expected a register or a constant".into()),
        };
        Ok(Register { slot, bits })
    }

    /// An operand to write. The sink `_` takes `bits`.
    pub fn destination(&mut self, operand: &Operand, bits: u32) -> Parsed<Register> {
        match *operand {
            Operand::Name("_", 0) => Ok(Register { slot: self.temporary(), bits }),
            Operand::Name(name, 0) => {
                let register =
                    self.register(name).ok_or_else(|| format!("unknown register {name}"))?;
                self.kernel.operands.push(Use { slot: register.slot, written: true });
                Ok(register)
            }
            _ => Err("expected a register to write".into()),
        }
    }
}
