//! A kernel's body: declarations, scopes, labels and instructions.

use std::collections::HashMap;

use super::lexer::{Lexer, Parsed};
use super::module::{Declarator, declarator, type_named};
use super::operand::{Operand, operand};
use super::symbols::{Symbols, Variable};
use super::{Action, Instruction, Kernel, Role, Target, order};
use crate::isa;
use crate::machine::Slot;

const MAX_SLOTS: u32 = 1 << 22;
const MAX_LOCAL_BYTES: u32 = 512 << 10;

enum Label<'a> {
    Instruction(u32),
    Table(Vec<&'a str>),
}

/// A branch whose label may come later.
struct Jump<'a> {
    from: usize,
    scope: usize,
    label: &'a str,
}

struct Scope {
    parent: Option<usize>,
    registers: usize,
}

struct Body<'a, 't> {
    symbols: Symbols<'a>,
    target: Target<'t>,
    scopes: Vec<Scope>,
    scope: usize,
    labels: HashMap<(usize, &'a str), Label<'a>>,
    jumps: Vec<Jump<'a>>,
    operands: Vec<Operand<'a>>,
    /// The instructions so far that have the dropped prefix.
    droppable: usize,
}

/// Parses from after the opening brace to after the closing one.
pub fn parse<'a>(lexer: &mut Lexer<'a>, symbols: Symbols<'a>, target: Target) -> Parsed<Kernel> {
    let mut body = Body {
        symbols,
        target,
        scopes: vec![Scope { parent: None, registers: 0 }],
        scope: 0,
        labels: HashMap::new(),
        jumps: Vec::new(),
        operands: Vec::new(),
        droppable: 0,
    };
    loop {
        if lexer.eat(b'{') {
            body.scopes
                .push(Scope { parent: Some(body.scope), registers: body.symbols.enter_scope() });
            body.scope = body.scopes.len() - 1;
        } else if lexer.eat(b'}') {
            let Scope { parent: Some(parent), registers } = body.scopes[body.scope] else { break };
            body.symbols.leave_scope(registers);
            body.scope = parent;
        } else if lexer.peek() == Some(b'.') {
            body.directive(lexer)?;
        } else if !lexer.eat(b';') {
            body.statement(lexer)?;
        }
    }
    body.push(Action::Exit, None, Role::Ordinary, lexer.line, body.symbols.kernel.operands.len());
    body.link(lexer)?;
    let mut kernel = body.symbols.finish();
    order::rank(&mut kernel.code);
    Ok(kernel)
}

impl<'a> Body<'a, '_> {
    fn directive(&mut self, lexer: &mut Lexer<'a>) -> Parsed<()> {
        match lexer.word()? {
            ".reg" => {
                let bits = type_named(lexer.word()?)?.bits();
                lexer.list(|lexer| {
                    let name = lexer.word()?;
                    let count = lexer.eat(b'<').then(|| lexer.size()).transpose()?;
                    self.symbols.declare(name, count, bits);
                    if self.symbols.kernel.slots > MAX_SLOTS {
                        return Err("too many registers".into());
                    }
                    count.map_or(Ok(()), |_| lexer.expect(b'>'))
                })?;
            }
            ".local" => {
                let Declarator { name, alignment, size, .. } = declarator(lexer)?;
                let address = self.symbols.kernel.local.add(0, alignment, size);
                if self.symbols.kernel.local.bytes() > MAX_LOCAL_BYTES {
                    return Err("more than 512 KiB of local memory".into());
                }
                self.symbols.variables.insert(name, Variable::At(address.into()));
            }
            ".shared" => {
                let Declarator { name, alignment, size, .. } = declarator(lexer)?;
                self.symbols.variables.insert(name, Variable::Shared { alignment, size });
            }
            ".pragma" => lexer.skip_past(";"),
            ".loc" => lexer.skip_past("\n"),
            word => return Err(format!("unknown directive {word}")),
        }
        Ok(())
    }

    fn define(&mut self, name: &'a str, label: Label<'a>) -> Parsed<()> {
        match self.labels.insert((self.scope, name), label) {
            None => Ok(()),
            Some(_) => Err(format!("the label {name} is defined twice")),
        }
    }

    fn drops(&mut self, opcode: &str) -> bool {
        let dropped = self.target.config.dropped.as_ref();
        dropped.filter(|dropped| opcode.starts_with(&dropped.prefix)).is_some_and(|dropped| {
            self.droppable += 1;
            dropped.only.is_none_or(|only| only + 1 == self.droppable)
        })
    }

    fn statement(&mut self, lexer: &mut Lexer<'a>) -> Parsed<()> {
        let first_use = self.symbols.kernel.operands.len();
        let mut guard = None;
        if lexer.eat(b'@') {
            let negated = lexer.eat(b'!');
            let predicate = self.symbols.source(&Operand::Name(lexer.word()?, 0), 1)?;
            if predicate.bits != 1 {
                return Err("a guard must be a predicate".into());
            }
            guard = Some((predicate.slot, negated));
        }
        let opcode = lexer.word()?;
        let line = lexer.line;
        if guard.is_none() && lexer.eat(b':') {
            let label = match lexer.eat_word(".branchtargets") {
                true => Label::Table(lexer.list(Lexer::word)?),
                false => Label::Instruction(self.symbols.kernel.code.len() as u32),
            };
            return self.define(opcode, label);
        }
        self.operands.clear();
        while !lexer.eat(b';') {
            if !self.operands.is_empty() {
                lexer.expect(b',')?;
            }
            self.operands.push(operand(lexer)?);
        }
        let decoded = isa::decode(opcode, &self.operands, &mut self.symbols, self.target);
        let mut decoded = decoded.inspect_err(|_| lexer.line = line)?;
        if self.drops(opcode) {
            self.symbols.kernel.operands.truncate(first_use);
            if !(opcode.starts_with("mbarrier") && opcode.contains("_wait")) {
                return Ok(());
            }
            // A dropped poll succeeds, or the loop around it would never end.
            self.operands.truncate(1);
            self.operands.push(Operand::Integer(1));
            decoded = isa::decode("mov.pred", &self.operands, &mut self.symbols, self.target)?;
        }
        if let Some(label) = decoded.label {
            self.jumps.push(Jump {
                from: self.symbols.kernel.code.len(),
                scope: self.scope,
                label,
            });
        }
        self.push(decoded.action, guard, decoded.role, line, first_use);
        Ok(())
    }

    fn push(
        &mut self,
        action: Action,
        guard: Option<(Slot, bool)>,
        role: Role,
        line: u32,
        first_use: usize,
    ) {
        let kernel = &mut self.symbols.kernel;
        let operands = first_use as u32..kernel.operands.len() as u32;
        kernel.code.push(Instruction {
            action,
            guard,
            line,
            rank: 0,
            starts_block: false,
            role,
            operands,
        });
    }

    /// Resolves every branch. On failure the lexer's line is the branch's.
    fn link(&mut self, lexer: &mut Lexer) -> Parsed<()> {
        for &Jump { from, scope, label } in &self.jumps {
            let find = |name| {
                let mut scopes =
                    std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent);
                scopes.find_map(|scope| self.labels.get(&(scope, name)))
            };
            let place = |name| match find(name) {
                Some(&Label::Instruction(index)) => Some(index),
                _ => None,
            };
            let instruction = &mut self.symbols.kernel.code[from];
            let linked = match (&mut instruction.action, find(label)) {
                (Action::Branch(target), _) => place(label).map(|index| *target = index),
                (Action::IndexedBranch { targets, .. }, Some(Label::Table(names))) => {
                    let places: Option<_> = names.iter().copied().map(place).collect();
                    places.map(|places| *targets = places)
                }
                _ => None,
            };
            if linked.is_none() {
                lexer.line = instruction.line;
                return Err(format!("unknown label {label}"));
            }
        }
        Ok(())
    }
}
