//! Lists of names in which a trailing `*` matches any suffix.

#[derive(Clone, Debug, Default)]
pub(crate) struct NamePatterns(Vec<String>);

impl NamePatterns {
    pub fn add_patterns(&mut self, patterns: impl IntoIterator<Item: Into<String>>) {
        self.0.extend(patterns.into_iter().map(Into::into));
    }

    /// Header names are case-insensitive, and `http` stores them in lowercase.
    pub fn add_header_patterns(&mut self, patterns: impl IntoIterator<Item: AsRef<str>>) {
        self.add_patterns(patterns.into_iter().map(|pattern| pattern.as_ref().trim().to_ascii_lowercase()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn matches(&self, name: &str) -> bool {
        self.0
            .iter()
            .any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix)))
    }
}
