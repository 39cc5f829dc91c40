//! Compiles the regular expressions that clients send, such as a consumer's topic subscription.
//!
//! Kafka reads them with RE2/J. Rust's `regex` crate refuses parts of that syntax, and gives others a different meaning,
//! such as `[a&&b]` and `\<`. So this module parses the expression itself, and leaves only the matching to that crate's
//! engine.

mod classes;
mod cursor;
mod parser;

use regex_automata::meta::Regex;
use regex_syntax::hir::{Hir, Look};

/// The most memory that one compiled expression may take, since a short expression can expand enormously.
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// The characters that the names to be matched can contain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alphabet {
    /// Names are in ASCII, as those of topics are. A class such as `\pL` then compiles to a few bytes, and not to many
    /// kilobytes.
    Ascii,
    Unicode,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    /// The fields are the fault, and the number of characters that had been read when it was found.
    #[error("{0}, at character {1}")]
    Syntax(&'static str, usize),
    #[error("it is too large to compile")]
    TooLarge,
}

/// A compiled regular expression.
pub struct Pattern(Regex);

impl Pattern {
    /// Compiles an expression in the syntax of RE2/J.
    pub fn compile(text: &str, alphabet: Alphabet) -> Result<Self, PatternError> {
        let parsed = parser::parse(text, alphabet)?;
        let anchored = Hir::concat(vec![Hir::look(Look::Start), parsed, Hir::look(Look::End)]);
        let compiled = Regex::builder()
            .configure(Regex::config().nfa_size_limit(Some(MAX_COMPILED_BYTES)))
            .build_from_hir(&anchored);
        compiled.map(Self).map_err(|_| PatternError::TooLarge)
    }

    /// Returns whether the expression matches the whole of `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }
}

#[cfg(test)]
mod tests;
