//! Compiles the regular expressions that clients send, such as a consumer's topic subscription.

use regex::bytes::{Regex, RegexBuilder};

/// The most memory that one compiled expression may take, since a short expression can expand enormously.
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// Compiles an expression in RE2's syntax. The result matches only whole names.
pub fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    // Java's `Pattern.quote` writes `\Q...\E`, which RE2 supports and the `regex` crate does not. So replace each such
    // section by its escaped text.
    let mut parts = pattern.split(r"\Q");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (quoted, rest) = part.split_once(r"\E").unwrap_or((part, ""));
        plain.extend([&regex::escape(quoted), rest]);
    }
    let build = |text: &str| {
        RegexBuilder::new(text)
            .unicode(false)
            .size_limit(MAX_COMPILED_BYTES)
            .build()
    };
    // Compile the expression on its own first. Otherwise an invalid one such as `a)|(b` would become valid inside the
    // parentheses below, and escape the anchors.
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
