//! Everything outside kernel bodies: the header, variables and kernel signatures.

use std::collections::HashMap;

use super::lexer::{Lexer, Parsed};
use super::operand::{Operand, vector};
use super::symbols::{Symbols, Variable};
use super::{Kernel, LoadError, Module, Target, body, operand};
use crate::chip::{Chip, DEFAULT_SHARED};
use crate::config::Config;
use crate::isa::Type;
use crate::memory::Memory;

const MAX_PARAMETER_BYTES: u32 = 32764;

/// `[.align N] .type name[N]...`
pub struct Declarator<'a> {
    pub name: &'a str,
    pub alignment: u32,
    pub size: u32,
    element_bytes: u32,
}

pub fn type_named(word: &str) -> Parsed<Type> {
    word.strip_prefix('.').and_then(Type::named).ok_or_else(|| format!("unknown type {word}"))
}

pub fn declarator<'a>(lexer: &mut Lexer<'a>) -> Parsed<Declarator<'a>> {
    let (mut alignment, mut element_bytes, mut is_pointer) = (None, None, false);
    while lexer.peek() == Some(b'.') {
        match lexer.word()? {
            // After `.ptr`, these describe what is pointed at.
            ".ptr" => is_pointer = true,
            ".global" if is_pointer => {}
            ".align" if is_pointer => _ = lexer.size()?,
            ".align" => alignment = Some(lexer.size()?),
            word => element_bytes = Some(type_named(word)?.bits().div_ceil(8)),
        }
    }
    let element_bytes = element_bytes.ok_or("expected a type")?;
    let (name, mut size) = (lexer.word()?, element_bytes);
    while lexer.eat(b'[') {
        let count = if lexer.peek() == Some(b']') { 0 } else { lexer.size()? };
        size = size
            .checked_mul(count)
            .filter(|&size| size < 1 << 24)
            .ok_or("the array is too large")?;
        lexer.expect(b']')?;
    }
    let alignment = alignment.unwrap_or(element_bytes);
    if !alignment.is_power_of_two() {
        return Err("an alignment must be a power of two".into());
    }
    Ok(Declarator { name, alignment, size, element_bytes })
}

/// The bytes of a `.global` or `.const` variable. What is not given is zero.
fn initial_bytes(lexer: &mut Lexer, declared: &Declarator) -> Parsed<Vec<u8>> {
    let values = match lexer.eat(b'=') {
        false => Vec::new(),
        true if lexer.peek() == Some(b'{') => vector(lexer)?,
        true => vec![operand::scalar(lexer)?],
    };
    let mut bytes = Vec::new();
    for value in values {
        let bits = match value {
            Operand::Integer(value) => value as u64,
            Operand::F32(bits) if declared.element_bytes == 4 => bits.into(),
            Operand::F64(bits) if declared.element_bytes == 8 => bits,
            _ => return Err("unsupported initialiser".into()),
        };
        bytes.extend(&bits.to_le_bytes()[..declared.element_bytes as usize]);
    }
    if bytes.len() > declared.size as usize {
        return Err("too many initialisers".into());
    }
    bytes.resize(declared.size as usize, 0);
    Ok(bytes)
}

fn directive<'a>(lexer: &mut Lexer<'a>, name: &str) -> Parsed<&'a str> {
    if lexer.word()? == name { lexer.word() } else { Err(format!("expected {name}")) }
}

fn version(lexer: &mut Lexer) -> Parsed<(u32, u32)> {
    let parts = directive(lexer, ".version")?.split_once('.');
    let version = parts.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    version.ok_or_else(|| "expected a version".into())
}

fn target<'a>(lexer: &mut Lexer, chip: &'a Chip, config: &'a Config) -> Parsed<Target<'a>> {
    let name = directive(lexer, ".target")?;
    let number = name.strip_prefix("sm_").map(|rest| rest.strip_suffix('a').unwrap_or(rest));
    let sm = number.and_then(|number| number.parse().ok());
    let sm: u32 = sm.ok_or_else(|| format!("unknown target {name}"))?;
    let specific = name.ends_with('a');
    if sm > chip.sm || (specific && sm != chip.sm) {
        return Err(format!("{name} code cannot run on sm_{}", chip.sm));
    }
    if directive(lexer, ".address_size")? != "64" {
        return Err("addresses must have 64 bits".into());
    }
    Ok(Target { sm, specific, chip, config })
}

fn block_shape(lexer: &mut Lexer) -> Parsed<[u32; 3]> {
    let sizes = lexer.list(Lexer::size)?;
    Ok([0, 1, 2].map(|axis| sizes.get(axis).copied().unwrap_or(1)))
}

fn entry<'a>(
    lexer: &mut Lexer<'a>,
    variables: &HashMap<&'a str, Variable>,
    target: Target,
) -> Parsed<Kernel> {
    let mut symbols = Symbols::new(lexer.word()?, variables.clone());
    if lexer.eat(b'(') && !lexer.eat(b')') {
        let parameter = |lexer: &mut Lexer<'a>| match lexer.word()? {
            ".param" => declarator(lexer),
            _ => Err("expected .param".into()),
        };
        for Declarator { name, alignment, size, .. } in lexer.list(parameter)? {
            let address = symbols.kernel.parameters.add(0, alignment, size);
            symbols.variables.insert(name, Variable::At(address.into()));
        }
        lexer.expect(b')')?;
    }
    if symbols.kernel.parameters.bytes() > MAX_PARAMETER_BYTES {
        return Err(format!("the parameters exceed {MAX_PARAMETER_BYTES} bytes"));
    }
    while !lexer.eat(b'{') {
        match lexer.word()? {
            ".maxntid" => {
                let threads = block_shape(lexer)?.into_iter().fold(1, u32::saturating_mul);
                symbols.kernel.max_threads = Some(threads);
            }
            ".reqntid" => symbols.kernel.required_block = Some(block_shape(lexer)?),
            ".explicitcluster" if target.sm >= 90 => symbols.kernel.needs_clusters = true,
            ".reqnctapercluster" if target.sm >= 90 => {
                symbols.kernel.required_cluster = Some(block_shape(lexer)?)
            }
            ".maxclusterrank" if target.sm >= 90 => {
                symbols.kernel.max_cluster_size = Some(lexer.size()?)
            }
            ".minnctapersm" | ".maxnreg" => _ = lexer.size()?,
            ".pragma" => lexer.skip_past(";"),
            word => return Err(format!("unknown directive {word}")),
        }
    }
    let kernel = body::parse(lexer, symbols, target)?;
    if kernel.static_shared.bytes() > DEFAULT_SHARED {
        return Err(format!("{} has more than 48 KiB of static shared memory", kernel.name));
    }
    Ok(kernel)
}

struct Loader<'a> {
    lexer: Lexer<'a>,
    memory: &'a Memory,
    kernels: Vec<Kernel>,
    allocations: Vec<u64>,
    /// Set when the failure is not the text's fault.
    refusal: Option<LoadError>,
}

impl Loader<'_> {
    fn refuse(&mut self, error: LoadError) -> String {
        self.refusal = Some(error);
        String::new()
    }

    fn upload(&mut self, bytes: &[u8]) -> Parsed<u64> {
        let len = bytes.len() as u64;
        let address =
            self.memory.allocate(len).ok_or_else(|| self.refuse(LoadError::OutOfMemory))?;
        self.allocations.push(address);
        let snapshot = self.memory.snapshot();
        let host = snapshot.find(address, len).ok_or("the context was destroyed")?;
        // SAFETY: `find` vouches for `len` bytes, which nothing else can name yet.
        unsafe { host.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(address)
    }

    fn load(&mut self, chip: &Chip, config: &Config) -> Parsed<()> {
        if version(&mut self.lexer)? > config.newest_ptx() {
            return Err(self.refuse(LoadError::TooNew));
        }
        let target = target(&mut self.lexer, chip, config)?;
        let mut variables = HashMap::new();
        let mut is_extern = false;
        while self.lexer.peek().is_some() {
            let word = self.lexer.word()?;
            match word {
                ".visible" | ".weak" | ".extern" => {}
                ".file" => self.lexer.skip_past("\n"),
                ".pragma" => self.lexer.skip_past(";"),
                ".entry" => self.kernels.push(entry(&mut self.lexer, &variables, target)?),
                ".shared" | ".global" | ".const" => {
                    let declared = declarator(&mut self.lexer)?;
                    let Declarator { alignment, size, .. } = declared;
                    let variable = match (word, is_extern) {
                        (".shared", true) => Variable::DynamicShared { alignment },
                        (".shared", false) => Variable::Shared { alignment, size },
                        (_, true) => return Err(format!("{} is not defined", declared.name)),
                        (_, false) => {
                            let bytes = initial_bytes(&mut self.lexer, &declared)?;
                            Variable::At(self.upload(&bytes)?)
                        }
                    };
                    variables.insert(declared.name, variable);
                    self.lexer.expect(b';')?;
                }
                ".func" => return Err("calls are not emulated; inline the function".into()),
                _ => return Err(format!("unknown directive {word}")),
            }
            is_extern = word == ".extern";
        }
        Ok(())
    }
}

/// Decodes every kernel and places the module's variables in `memory`.
pub fn parse(
    source: &str,
    chip: &Chip,
    config: &Config,
    memory: &Memory,
) -> Result<Module, LoadError> {
    let lexer = Lexer::new(source);
    let mut loader =
        Loader { lexer, memory, kernels: Vec::new(), allocations: Vec::new(), refusal: None };
    let outcome = loader.load(chip, config);
    let Loader { lexer, kernels, allocations, refusal, .. } = loader;
    let Err(reason) = outcome else {
        return Ok(Module { source: source.into(), kernels, variables: allocations });
    };
    for address in allocations {
        memory.free(address);
    }
    Err(refusal.unwrap_or(LoadError::Invalid { line: lexer.line, reason }))
}
