//! Prints a formula as WGSL.

use std::collections::BTreeSet;

use samebits_core::formula::{Combine, Formula, Instruction, Program, Step};

use crate::Form;
use crate::kernel::INPUT_NAMES;

/// The steps that the native form leaves to the driver.
pub(crate) const NATIVE_STEPS: &[Step] = &[Step::Add, Step::Sub, Step::Mul];

/// How a native formula is written out in integers, for operands out of range. No bit depends on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fallback {
    /// Step after step.
    Straight,
    /// As a loop that takes one step a round. That is slow, but costs only one round on a driver that runs
    /// both sides of every branch.
    Looped,
}

fn is_native(instruction: &Instruction) -> bool {
    matches!(instruction, Instruction::Step(step, _) if NATIVE_STEPS.contains(step))
}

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
    let native = program.instructions().iter().filter(|instruction| is_native(instruction));
    let operands = BTreeSet::from_iter(native.flat_map(Instruction::operands));
    let notes = operands.iter().map(|at| format!("    range = with_operand(range, v{at});\n"));
    format!("    var range = NO_OPERANDS;\n{}", notes.collect::<String>())
}

/// Round n leaves the nth native step in a variable. Every round takes the other steps again. The driver
/// cannot know how many there are, or it would unroll them.
fn looped(program: &Program) -> String {
    let [mut variables, mut steps, mut choices, mut stores] = [const { String::new() }; 4];
    let mut round = 0;
    for (index, instruction) in program.instructions().iter().enumerate() {
        let Instruction::Step(step, from) = *instruction else { continue };
        let operands = from.map(|operand| format!("v{operand}"));
        if !is_native(instruction) {
            steps += &format!("let v{index} = {};\n", expression(step, operands, Form::Integer));
            continue;
        }
        let ([a, b, _], is_product) = (operands, u32::from(step == Step::Mul));
        let b = if step == Step::Sub { format!("{b} ^ SIGN") } else { b };
        variables += &format!("var v{index} = 0u;\n");
        choices += &format!("x = select(x, vec3u({a}, {b}, {is_product}u), n == {round}u);\n");
        stores += &format!("v{index} = select(v{index}, y, n == {round}u);\n");
        round += 1;
    }
    let last = program.instructions().len() - 1;
    format!(
        "{variables}var result = 0u;\nfor (var n = 0u; n <= {round}u + params.zero; n++) {{\n{steps}result = v{last};\n\
         var x = vec3u();\n{choices}let y = select(soft_add(x.x, x.y), soft_mul(x.x, x.y), x.z != 0u);\n\
         {stores}}}\nreturn result;\n"
    )
}

/// `term(at)`, and how terms are combined.
pub(crate) fn term(formula: Formula<'_>, form: Form, fallback: Fallback) -> String {
    let (program, takes_max) = (formula.program(), formula.combine() == Some(Combine::Max));
    let result = format!("return v{};", program.instructions().len() - 1);
    let mut body = declarations(program, None);
    if form == Form::Native && program.count(NATIVE_STEPS) > 0 {
        let (steps, guard) = (declarations(program, Some(form)), guard(program));
        body += &format!("    {{\n{steps}{guard}    if is_safe(range) {{ {result} }}\n    }}\n");
    }
    body += &match (form, fallback) {
        // A round costs about as much as four steps.
        (Form::Native, Fallback::Looped) if program.count(NATIVE_STEPS) > 8 => looped(program),
        _ => format!("{}    {result}\n", declarations(program, Some(Form::Integer))),
    };
    format!("const TAKES_MAX = {takes_max};\nfn term(at: vec4u) -> u32 {{\n{body}}}\n")
}
