//! The regular expressions that clients send.

use regex::bytes::{Regex, RegexBuilder};

const MAX_COMPILED_BYTES: usize = 1 << 20;

/// Compiles an expression in RE2's syntax, to match whole names.
pub fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    // Java's `Pattern.quote` writes `\Q...\E`, which RE2 knows and the `regex` crate does not.
    let mut parts = pattern.split(r"\Q");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (quoted, rest) = part.split_once(r"\E").unwrap_or((part, ""));
        plain.extend([&regex::escape(quoted), rest]);
    }
    let build = |text: &str| RegexBuilder::new(text).unicode(false).size_limit(MAX_COMPILED_BYTES).build();
    // On its own first, or `a)|(b` would pass.
    build(&plain)?;
    build(&format!("^(?:{plain})$"))
}

#[cfg(test)]
mod tests {
    use super::compile;

    #[test]
    fn an_expression_matches_whole_names_in_the_syntax_of_re2() {
        let matches = |pattern, name: &str| compile(pattern).unwrap().is_match(name.as_bytes());
        assert!(matches("a|b-.*", "b-1") && !matches("a|b-.*", "ab-1"));
        assert!(matches(r"\Qa.b\E-\d+", "a.b-12") && !matches(r"\Qa.b\E-\d+", "axb-12"));
        assert!(matches(r"(?i)\w{1,249}", "Orders"));
        for refused in ["a)|(b", "(?=a)", "[", "((a{999}){999}){999}"] {
            assert!(compile(refused).is_err(), "{refused}");
        }
    }
}
