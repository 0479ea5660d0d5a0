//! Prints a formula as WGSL.

use std::collections::BTreeSet;

use samebits_core::formula::{Combine, Formula, Instruction, PARAMETERS, Program, Step};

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

/// The f32 of a binding at a position.
pub(crate) fn element_of(name: &str) -> String {
    format!("widen({name}_encoding(), {name}_at(at))")
}

/// The value of instruction n is `v{n}`. This declares those that the formula of a pass reads.
fn operands(program: &Program, pass: usize, input: &dyn Fn(usize) -> String) -> String {
    let declare = |(index, instruction): (usize, &Instruction)| {
        let value = match *instruction {
            Instruction::Step(..) => return None,
            Instruction::Input(number) => input(number),
            Instruction::Parameter(at) => {
                format!("params.args.parameters[{}][{}]", (pass * PARAMETERS + at) / 4, at % 4)
            }
            Instruction::Random => "random_bits_at(at)".into(),
            Instruction::Constant(bits) => format!("{bits:#X}u"),
        };
        Some(format!("    let v{index} = {value};\n"))
    };
    program.instructions().iter().enumerate().filter_map(declare).collect()
}

/// Declares the others.
fn steps(program: &Program, form: Form) -> String {
    let declare = |(index, instruction): (usize, &Instruction)| {
        let Instruction::Step(step, from) = *instruction else { return None };
        let value = expression(step, from.map(|operand| format!("v{operand}")), form);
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

/// `term_N(at)` for pass N, and `total_N` if terms are combined. `input` prints the value of an input.
pub(crate) fn functions(
    formula: Formula<'_>,
    pass: usize,
    input: &dyn Fn(usize) -> String,
    (form, fallback): (Form, Fallback),
) -> String {
    let program = formula.program();
    let result = format!("return v{};", program.instructions().len() - 1);
    let mut body = operands(program, pass, input);
    if form == Form::Native && program.count(NATIVE_STEPS) > 0 {
        let (steps, guard) = (steps(program, form), guard(program));
        body += &format!("    {{\n{steps}{guard}    if is_safe(range) {{ {result} }}\n    }}\n");
    }
    body += &match (form, fallback) {
        // A round costs about as much as four steps.
        (Form::Native, Fallback::Looped) if program.count(NATIVE_STEPS) > 8 => looped(program),
        _ => format!("{}    {result}\n", steps(program, Form::Integer)),
    };
    let total = formula.combine().map(|combine| {
        include_str!("../wgsl/kernels/layers/total.wgsl")
            .replace("PASS", &pass.to_string())
            .replace("TAKES_MAX", &(combine == Combine::Max).to_string())
    });
    format!("fn term_{pass}(at: vec4u) -> u32 {{\n{body}}}\n{}", total.unwrap_or_default())
}

/// Names the pass whose terms `layers/store.wgsl` stores.
pub(crate) fn stored_term(pass: usize) -> String {
    format!("fn term(at: vec4u) -> u32 {{ return term_{pass}(at); }}\n")
}

/// Those of a kernel that has one formula.
pub(crate) fn alone(formula: Formula<'_>, form: Form, fallback: Fallback) -> String {
    functions(formula, 0, &|input| element_of(INPUT_NAMES[input]), (form, fallback))
        + &stored_term(0)
}
