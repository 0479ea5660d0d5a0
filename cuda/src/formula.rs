//! Prints a formula as CUDA C++.

use samebits_core::formula::{Combine, Formula, Instruction, Step};

fn expression(step: Step, [a, b, c]: [String; 3]) -> String {
    let on_floats = |sign| format!("float_of({a}) {sign} float_of({b})");
    match step {
        Step::Add => format!("bits_of({})", on_floats("+")),
        Step::Sub => format!("bits_of({})", on_floats("-")),
        Step::Mul => format!("bits_of({})", on_floats("*")),
        Step::Div => format!("bits_of({})", on_floats("/")),
        Step::Sqrt => format!("bits_of(sqrtf(float_of({a})))"),
        Step::Fma => format!("bits_of(__fmaf_rn(float_of({a}), float_of({b}), float_of({c})))"),
        Step::Less => on_floats("<"),
        Step::AtMost => on_floats("<="),
        Step::Equal => on_floats("=="),
        Step::Plus => format!("{a} + {b}"),
        Step::Minus => format!("{a} - {b}"),
        Step::Times => format!("{a} * {b}"),
        Step::TimesHigh => format!("__umulhi({a}, {b})"),
        Step::And => format!("{a} & {b}"),
        Step::Or => format!("{a} | {b}"),
        Step::Xor => format!("{a} ^ {b}"),
        Step::ShiftLeft => format!("{a} << ({b} & 31)"),
        Step::ShiftRight => format!("{a} >> ({b} & 31)"),
        Step::LeadingZeros => format!("__clz({a})"),
        Step::Below => format!("{a} < {b}"),
        Step::Same => format!("{a} == {b}"),
        Step::Select => format!("{a} ? {b} : {c}"),
    }
}

fn specialization((index, formula): (usize, Formula<'_>)) -> String {
    let instructions = formula.program().instructions();
    let declare = |(index, instruction): (usize, &Instruction)| {
        let value = match *instruction {
            Instruction::Input(input) => format!("bits_of(inputs[{input}][lane])"),
            Instruction::Parameter(which) => format!("parameters[{which}]"),
            Instruction::Random => "random".into(),
            Instruction::Constant(bits) => format!("{bits:#X}u"),
            Instruction::Step(step, from) => expression(step, from.map(|at| format!("v{at}"))),
        };
        format!("        const u32 v{index} = {value};\n")
    };
    let values: String = instructions.iter().enumerate().map(declare).collect();
    let facts = [
        ("INPUTS", formula.inputs()),
        ("RANDOM", formula.is_random().into()),
        ("FUSED", matches!(formula, Formula::Fused(_)).into()),
        ("FOLDS", formula.combine().is_some().into()),
        ("TAKES_MAX", (formula.combine() == Some(Combine::Max)).into()),
    ];
    let facts = facts.map(|(name, value)| format!("{name} = {value}")).join(", ");
    let last = instructions.len() - 1;
    format!(
        "
template <> struct Formula<{index}> {{
    static constexpr int {facts};
    template <class Inputs>
    static INLINE float at(const Parameters& parameters, const Inputs& inputs, int lane, u32 random) {{
{values}        return float_of(v{last});
    }}
}};"
    )
}

/// The macros by which `layers/formula.cuh` knows them.
pub(crate) fn macros(formulas: &[Formula<'_>]) -> String {
    let text: String = formulas.iter().copied().enumerate().map(specialization).collect();
    let (count, text) = (formulas.len(), text.replace('\n', " \\\n"));
    format!("#define FORMULA_COUNT {count}\n#define FORMULAS{text}\n")
}
