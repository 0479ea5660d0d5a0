//! Rust's test runner reports a test as skipped only if that was decided when it was compiled.

use proc_macro::TokenStream;

/// Stands in place of `#[test]`, and has the test ignored while `SAMEBITS_VECTORS` is unset.
#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    // This use of the variable makes Cargo compile the test again when it changes.
    let mut prefix =
        r#"const _: Option<&str> = option_env!("SAMEBITS_VECTORS"); #[test]"#.to_owned();
    if std::env::var_os("SAMEBITS_VECTORS").is_none_or(|folder| folder.is_empty()) {
        prefix += r#"#[ignore = "SAMEBITS_VECTORS is unset"]"#;
    }
    prefix.parse::<TokenStream>().into_iter().chain([function]).collect()
}
