//! Reads the manual's Markdown pages for rustdoc.

use syn::{Error, LitStr, Result};

/// Reads `docs/PAGE` of the crate being documented. A link to `other-page.md#anchor` becomes one to
/// the module `other_page`.
pub fn read_page(page: &LitStr) -> Result<String> {
    let path = format!("{}/docs/{}", std::env::var("CARGO_MANIFEST_DIR").unwrap_or_default(), page.value());
    let text = std::fs::read_to_string(&path).map_err(|error| Error::new(page.span(), format!("{path}: {error}")))?;
    let rewrite_target = |part: &str| match part.split_once(".md") {
        Some((name, rest)) if name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-') => {
            format!("crate::manual::{}{rest}", name.replace('-', "_"))
        }
        _ => part.to_owned(),
    };
    Ok(text.split("](").map(rewrite_target).collect::<Vec<_>>().join("]("))
}
