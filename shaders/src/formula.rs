//! Prints a formula as WGSL.

use std::collections::BTreeSet;

use samebits_core::formula::{Combine, Formula, Instruction, Program, Step};

use crate::Form;
use crate::kernel::INPUT_NAMES;

/// The steps that the native form leaves to the driver.
pub(crate) const NATIVE_STEPS: &[Step] = &[Step::Add, Step::Sub, Step::Mul];

fn expression(step: Step, [a, b, c]: [String; 3], form: Form) -> String {
    let floats = if form == Form::Native { "quick" } else { "soft" };
    let compared =
        |sign| format!("u32(are_ordered({a}, {b}) & (signed_order({a}) {sign} signed_order({b})))");
    match step {
        Step::Add => format!("{floats}_add({a}, {b})"),
        Step::Sub => format!("{floats}_add({a}, {b} ^ SIGN)"),
        Step::Mul => format!("{floats}_mul({a}, {b})"),
        Step::Div => format!("f_div({a}, {b})"),
        Step::Sqrt => format!("f_sqrt({a})"),
        Step::Fma => format!("soft_fma({a}, {b}, {c})"),
        Step::Less => compared("<"),
        Step::AtMost => compared("<="),
        Step::Equal => compared("=="),
        Step::Plus => format!("{a} + {b}"),
        Step::Minus => format!("{a} - {b}"),
        Step::Times => format!("{a} * {b}"),
        Step::TimesHigh => format!("multiply_wide({a}, {b}).y"),
        Step::And => format!("{a} & {b}"),
        Step::Or => format!("{a} | {b}"),
        Step::Xor => format!("{a} ^ {b}"),
        Step::ShiftLeft => format!("{a} << ({b} & 31u)"),
        Step::ShiftRight => format!("{a} >> ({b} & 31u)"),
        Step::LeadingZeros => format!("countLeadingZeros({a})"),
        Step::Below => format!("u32({a} < {b})"),
        Step::Same => format!("u32({a} == {b})"),
        Step::Select => format!("select({c}, {b}, {a} != 0u)"),
    }
}

/// The value of instruction n is `v{n}`. With `None` this declares what the formula reads, and with a
/// form its steps.
fn declarations(program: &Program, form: Option<Form>) -> String {
    let declare = |(index, instruction): (usize, &Instruction)| {
        let value = match (*instruction, form) {
            (Instruction::Step(step, from), Some(form)) => {
                expression(step, from.map(|operand| format!("v{operand}")), form)
            }
            (Instruction::Step(..), None) | (_, Some(_)) => return None,
            (Instruction::Input(input), _) => {
                format!("widen({0}_encoding(), {0}_at(at))", INPUT_NAMES[input])
            }
            (Instruction::Parameter(at), _) => {
                format!("params.args.parameters[{}][{}]", at / 4, at % 4)
            }
            (Instruction::Random, _) => "random_bits_at(at)".into(),
            (Instruction::Constant(bits), _) => format!("{bits:#X}u"),
        };
        Some(format!("    let v{index} = {value};\n"))
    };
    program.instructions().iter().enumerate().filter_map(declare).collect()
}

/// Whether every native step had operands in its range.
fn guard(program: &Program) -> String {
    let native = program.instructions().iter().filter(
        |instruction| matches!(instruction, Instruction::Step(step, _) if NATIVE_STEPS.contains(step)),
    );
    let operands = BTreeSet::from_iter(native.flat_map(Instruction::operands));
    let notes = operands.iter().map(|at| format!("    range = with_operand(range, v{at});\n"));
    format!("    var range = NO_OPERANDS;\n{}", notes.collect::<String>())
}

/// `term(at)`, and how terms are combined.
pub(crate) fn term(formula: Formula<'_>, form: Form) -> String {
    let (program, takes_max) = (formula.program(), formula.combine() == Some(Combine::Max));
    let result = format!("return v{};", program.instructions().len() - 1);
    let mut body = declarations(program, None);
    if form == Form::Native && program.count(NATIVE_STEPS) > 0 {
        let (steps, guard) = (declarations(program, Some(form)), guard(program));
        body += &format!("    {{\n{steps}{guard}    if is_safe(range) {{ {result} }}\n    }}\n");
    }
    body += &declarations(program, Some(Form::Integer));
    format!(
        "const TAKES_MAX = {takes_max};\nfn term(at: vec4u) -> u32 {{\n{body}    {result}\n}}\n"
    )
}
