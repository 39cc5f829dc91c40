//! Reads the characters, escapes and repeat counts of a regular expression.

use super::PatternError;

/// The highest count in a repetition such as `{2,5}`.
const MAX_REPEAT_COUNT: u32 = 1000;

/// How often something may repeat.
pub struct Counts {
    pub min: u32,
    /// This is `None` if there is no limit.
    pub max: Option<u32>,
}

/// A position in a regular expression.
pub struct Cursor<'a> {
    whole: &'a str,
    pub rest: &'a str,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            whole: text,
            rest: text,
        }
    }

    /// Returns the error for a fault at this position.
    pub fn error(&self, fault: &'static str) -> PatternError {
        let read = &self.whole[..self.whole.len() - self.rest.len()];
        PatternError::Syntax(fault, read.chars().count())
    }

    pub fn next_char(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    /// Skips `prefix` if it comes next, and returns whether it did.
    pub fn skip(&mut self, prefix: &str) -> bool {
        self.rest
            .strip_prefix(prefix)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    /// Returns the text before the next `end`, and skips both. Skips nothing if there is no `end`.
    pub fn take_until(&mut self, end: &str) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(taken)
    }

    /// Takes up to `max_len` digits.
    fn take_digits(&mut self, radix: u32, max_len: usize) -> &'a str {
        let digits = self.rest.chars().take(max_len).take_while(|c| c.is_digit(radix));
        let (taken, rest) = self.rest.split_at(digits.count());
        self.rest = rest;
        taken
    }

    /// Reads what follows a backslash that stands for one character, and returns the code point. That need not be a
    /// `char`, because an escape can name a surrogate.
    pub fn escaped_code_point(&mut self) -> Result<u32, PatternError> {
        let octal = self.take_digits(8, 3);
        let code_point = match octal {
            "" => self.escaped_letter(),
            // A single digit other than 0 would be a backreference, which RE2/J lacks.
            _ if octal.len() == 1 && octal != "0" => None,
            _ => u32::from_str_radix(octal, 8).ok(),
        };
        code_point.ok_or_else(|| self.error("an escape is invalid"))
    }

    fn escaped_letter(&mut self) -> Option<u32> {
        let meant = match self.next_char()? {
            'x' => return self.hexadecimal(),
            'a' => '\x07',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            other if other.is_ascii_alphanumeric() => return None,
            other => other,
        };
        Some(meant.into())
    }

    /// Reads two hexadecimal digits, or any number of them in braces.
    fn hexadecimal(&mut self) -> Option<u32> {
        let has_braces = self.skip("{");
        let digits = self.take_digits(16, if has_braces { usize::MAX } else { 2 });
        let is_complete = if has_braces {
            self.skip("}")
        } else {
            digits.len() == 2
        };
        let code_point = u32::from_str_radix(digits, 16).ok()?;
        (is_complete && code_point <= char::MAX.into()).then_some(code_point)
    }

    /// Reads what follows the brace in `{2}`, `{2,}` or `{2,5}`. If anything else follows, this skips nothing and returns
    /// `None`, and the brace stands for itself.
    pub fn repeat_counts(&mut self) -> Result<Option<Counts>, PatternError> {
        let start = self.rest;
        let Some(counts) = self.unchecked_counts() else {
            self.rest = start;
            return Ok(None);
        };
        if (counts.min..=MAX_REPEAT_COUNT).contains(&counts.max.unwrap_or(counts.min)) {
            Ok(Some(counts))
        } else {
            Err(self.error("repeat counts must be in order and at most 1000"))
        }
    }

    fn unchecked_counts(&mut self) -> Option<Counts> {
        let min = self.count()?;
        let max = match self.skip(",") {
            false => Some(min),
            true if self.rest.starts_with('}') => None,
            true => Some(self.count()?),
        };
        self.skip("}").then_some(Counts { min, max })
    }

    /// Reads a decimal number that has no leading zero.
    fn count(&mut self) -> Option<u32> {
        let digits = self.take_digits(10, usize::MAX);
        let is_number = digits == "0" || !(digits.is_empty() || digits.starts_with('0'));
        is_number.then(|| digits.parse().unwrap_or(u32::MAX))
    }
}
