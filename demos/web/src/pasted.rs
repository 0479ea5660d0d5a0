//! Reads numbers from text as people type and paste it.

/// More would not be read by anyone, and would make the page's table slow.
const MOST_VALUES: usize = 1024;
const MOST_NAMED: usize = 8;
const LONGEST_QUOTE: usize = 24;

/// What NumPy, PyTorch and JAX print around values, less any module and any digits at the end.
const WRAPPERS: [&str; 9] =
    ["array", "matrix", "tensor", "float", "bfloat", "half", "double", "int", "uint"];
/// What they print after the values, as `name=value`.
const PROPERTIES: [&str; 15] = [
    "shape",
    "size",
    "dtype",
    "device",
    "grad_fn",
    "requires_grad",
    "weak_type",
    "layout",
    "names",
    "nnz",
    "indices",
    "quantization_scheme",
    "scale",
    "zero_point",
    "axis",
];
const PARAMETER_HEADING: &str = "Parameter containing:";

#[derive(Default)]
pub(crate) struct Pasted {
    pub values: Vec<f32>,
    /// A sentence for each thing that was left out, or that may have been misread.
    pub problems: Vec<String>,
}

/// Brackets too, so that a list from Python or JSON can be pasted whole.
fn separates(letter: char) -> bool {
    letter.is_whitespace() || ",;[]()\u{200B}\u{FEFF}".contains(letter)
}

/// The length of the word at the start of `text`, with all that its brackets hold.
fn length_with_brackets(text: &str) -> usize {
    let mut depth = 0usize;
    let end = text.find(|letter| {
        match letter {
            '(' | '[' => depth += 1,
            ')' | ']' if depth > 0 => depth -= 1,
            _ => return depth == 0 && separates(letter),
        }
        false
    });
    end.unwrap_or(text.len())
}

fn is_wrapper(word: &str) -> bool {
    let name = word.rsplit('.').next().unwrap_or_default();
    WRAPPERS
        .contains(&&*name.trim_end_matches(|letter: char| letter.is_ascii_digit()).to_lowercase())
}

/// The words of `text`, without a printout's wrappers and properties. Any other name keeps its brackets,
/// so that the 4096 of `torch.Size([4096])` is not taken for a value.
fn items(mut text: &str) -> Vec<&str> {
    let mut items = Vec::new();
    loop {
        text = text.trim_start_matches(separates);
        let (word, rest) = text
            .split_at(text.find(|letter| letter == '=' || separates(letter)).unwrap_or(text.len()));
        let is_name =
            word.starts_with(char::is_alphabetic) && !word.ends_with(':') && number(word).is_err();
        let (length, is_item) = match rest.chars().next() {
            None if word.is_empty() => return items,
            Some('=') if PROPERTIES.contains(&word) => (length_with_brackets(text), false),
            Some('=') => (word.len() + 1, true),
            Some('(') if is_wrapper(word) => (word.len(), false),
            Some('(' | '[') if is_name => (length_with_brackets(text), true),
            _ if text.starts_with(PARAMETER_HEADING) => (PARAMETER_HEADING.len(), false),
            _ => (word.len(), true),
        };
        items.extend(is_item.then_some(&text[..length]));
        text = &text[length..];
    }
}

fn number(word: &str) -> Result<f32, &'static str> {
    let word = word.trim_matches('"').replace('\u{2212}', "-");
    if word.trim_start_matches(['-', '+']).to_lowercase().starts_with("0x") {
        return Err("is in hex; write its value in decimal");
    }
    let value: f32 = word.parse().map_err(|_| "is not a number")?;
    let digits = word.split(['e', 'E']).next().unwrap_or_default();
    let has_magnitude = digits.contains(|letter| ('1'..='9').contains(&letter));
    match value {
        _ if has_magnitude && value.is_infinite() => Err("is too large for f32"),
        0.0 if has_magnitude => Err("is too small for f32"),
        _ => Ok(value),
    }
}

fn quote(word: &str) -> String {
    let shown: String = word.chars().take(LONGEST_QUOTE).collect();
    format!("“{shown}{}”", if shown.len() < word.len() { "…" } else { "" })
}

/// Whether some comma may be part of a number, as in `1,5; 2,5` or `1,000.5`.
fn has_comma_in_number(text: &str) -> bool {
    text.split(|letter| letter != ',' && separates(letter)).any(|cell| {
        let Some((_, rest)) = cell.split_once(',') else { return false };
        let is_decimal = !rest.is_empty() && cell.replacen(',', ".", 1).parse::<f32>().is_ok();
        let whole = rest.split('.').next().unwrap_or_default();
        let is_grouped = whole.split(',').all(|group| group.len() == 3)
            && cell.replace(',', "").parse::<f32>().is_ok();
        is_decimal || is_grouped
    })
}

pub(crate) fn read(text: &str) -> Pasted {
    let (mut pasted, mut unread) = (Pasted::default(), 0);
    let (gaps, words): (Vec<_>, Vec<_>) =
        items(text).into_iter().partition(|word| ["...", "…"].contains(word));
    for (index, word) in words.into_iter().enumerate() {
        match number(word) {
            Ok(value) => pasted.values.push(value),
            Err(why) => {
                unread += 1;
                if unread <= MOST_NAMED {
                    pasted.problems.push(format!("Item {}, {}, {why}.", index + 1, quote(word)));
                }
            }
        }
    }
    if unread > MOST_NAMED {
        pasted.problems.push(format!("{} more cannot be read either.", unread - MOST_NAMED));
    }
    if !gaps.is_empty() {
        pasted.problems.push(
            "The printout leaves values out at “...”, so the scales are those of the rest.".into(),
        );
    }
    if pasted.values.len() > MOST_VALUES {
        pasted.problems.push(format!(
            "Only the first {MOST_VALUES} of {} values are used.",
            pasted.values.len()
        ));
        pasted.values.truncate(MOST_VALUES);
    }
    if has_comma_in_number(text) {
        pasted.problems.push(
            "A comma always separates two values: write 1000.5, not 1,000.5 or 1000,5.".into(),
        );
    }
    pasted
}
