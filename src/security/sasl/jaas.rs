//! Parses JAAS, the syntax of `sasl.jaas.config` and of the file in `java.security.auth.login.config`:
//!
//! ```text
//! KafkaServer {
//!     org.apache.kafka.common.security.plain.PlainLoginModule required user_ann="secret";
//! };
//! ```
//!
//! The setting holds one entry without the section around it. No error quotes the text, because any word of it may be a
//! password.

use std::collections::BTreeMap;
use std::str::Chars;

const EXPECTED_ENTRY: &str = "expected MODULE required NAME=\"VALUE\" ...;";
const EXPECTED_SECTION: &str = "expected NAME { MODULE required ...; };";
const CONTROL_FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

/// One login module with its options.
#[derive(Clone)]
pub struct Entry {
    /// The module's Java class.
    pub module: String,
    pub options: BTreeMap<String, String>,
}

/// The entries of a JAAS file, by the name of their section.
pub type Sections = BTreeMap<String, Vec<Entry>>;

/// A syntax error in a JAAS file.
#[derive(Debug, PartialEq, Eq)]
pub struct FileError {
    pub line: usize,
    pub reason: &'static str,
}

/// Parses the value of `sasl.jaas.config`.
pub fn parse_entry(text: &str) -> Result<Entry, &'static str> {
    let mut parser = Parser { rest: text };
    let entry = parser.entry()?;
    if !parser.is_at_end() {
        return Err("it must have only one login module, with one semicolon at its end");
    }
    Ok(entry)
}

/// Parses a JAAS file.
pub fn parse_file(text: &str) -> Result<Sections, FileError> {
    let mut parser = Parser { rest: text };
    parser.sections().map_err(|reason| FileError {
        line: 1 + text[..text.len() - parser.rest.len()].matches('\n').count(),
        reason,
    })
}

struct Parser<'a> {
    /// The text that has not been parsed yet.
    rest: &'a str,
}

impl Parser<'_> {
    fn sections(&mut self) -> Result<Sections, &'static str> {
        let mut sections = Sections::new();
        while !self.is_at_end() {
            let name = self.word().map_err(|_| EXPECTED_SECTION)?;
            if sections.contains_key(&name) {
                return Err("an earlier section has the same name");
            }
            if !self.take('{') {
                return Err(EXPECTED_SECTION);
            }
            let mut entries = Vec::new();
            while !self.take('}') {
                entries.push(self.entry()?);
            }
            self.take(';');
            sections.insert(name, entries);
        }
        Ok(sections)
    }

    /// Parses an entry and its semicolon, which may be left out at the end of the text.
    fn entry(&mut self) -> Result<Entry, &'static str> {
        let module = self.word()?;
        if !CONTROL_FLAGS.contains(&self.word()?.to_ascii_lowercase().as_str()) {
            return Err(EXPECTED_ENTRY);
        }
        let mut options = BTreeMap::new();
        while !self.take(';') && !self.is_at_end() {
            let name = self.word()?;
            if !self.take('=') {
                return Err(EXPECTED_ENTRY);
            }
            options.insert(name, self.word()?);
        }
        Ok(Entry { module, options })
    }

    /// Parses a word, which may be in single or double quotes.
    fn word(&mut self) -> Result<String, &'static str> {
        self.skip_space_and_comments();
        if let Some(quote @ ('"' | '\'')) = self.rest.chars().next() {
            return self.quoted_word(quote);
        }
        let ends_word = |letter: char| letter.is_whitespace() || "=;{}\"'".contains(letter);
        let (word, rest) = self
            .rest
            .split_at(self.rest.find(ends_word).unwrap_or(self.rest.len()));
        self.rest = rest;
        if word.is_empty() {
            return Err(EXPECTED_ENTRY);
        }
        Ok(word.to_owned())
    }

    fn quoted_word(&mut self, quote: char) -> Result<String, &'static str> {
        const NOT_CLOSED: &str = "a quote is not closed";
        let mut letters = self.rest[1..].chars();
        let mut word = String::new();
        loop {
            match letters.next().ok_or(NOT_CLOSED)? {
                letter if letter == quote => break,
                '\n' | '\r' => return Err(NOT_CLOSED),
                '\\' => word.push(unescape(&mut letters).ok_or(NOT_CLOSED)?),
                letter => word.push(letter),
            }
        }
        self.rest = letters.as_str();
        Ok(word)
    }

    /// Skips `sign` if it comes next, and returns whether it did.
    fn take(&mut self, sign: char) -> bool {
        self.skip_space_and_comments();
        let after = self.rest.strip_prefix(sign);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn is_at_end(&mut self) -> bool {
        self.skip_space_and_comments();
        self.rest.is_empty()
    }

    fn skip_space_and_comments(&mut self) {
        loop {
            self.rest = self.rest.trim_start();
            let comment_end = match self.rest.get(..2) {
                Some("//") => "\n",
                Some("/*") => "*/",
                _ => return,
            };
            self.rest = self.rest[2..]
                .split_once(comment_end)
                .map_or("", |(_, after)| after);
        }
    }
}

/// Reads what follows a backslash in a quoted word. The escapes are those of Java's `StreamTokenizer`.
fn unescape(letters: &mut Chars<'_>) -> Option<char> {
    Some(match letters.next()? {
        'a' => '\x07',
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'v' => '\x0b',
        first @ '0'..='7' => {
            // An octal escape has at most three digits, and ends before its value would exceed 255.
            let mut code = first as u8 - b'0';
            for _ in 0..if first <= '3' { 2 } else { 1 } {
                if let Some(digit @ '0'..='7') = letters.clone().next() {
                    code = code * 8 + (digit as u8 - b'0');
                    letters.next();
                }
            }
            code.into()
        }
        other => other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_unquoted_as_java_does_it() {
        for (written, value) in [
            (r#""a b;=//c""#, "a b;=//c"),
            (r#"'say "ñ"'"#, "say \"ñ\""),
            (r#""\\\"\t\q""#, "\\\"\tq"),
            (r#""\101\618\477""#, "A18'7"),
            ("/* note */ bare-word_1", "bare-word_1"),
        ] {
            let entry = parse_entry(&format!("a.Module REQUIRED x = {written} y=\"\" ; // note")).unwrap();
            assert_eq!((&*entry.options["x"], &*entry.options["y"]), (value, ""));
        }
    }

    #[test]
    fn an_error_in_a_file_has_its_line() {
        for (text, line, reason) in [
            (
                "A {\n M required a=\"b;\n c=\"d\";\n};",
                2,
                "a quote is not closed",
            ),
            ("A {\n M required a=b\n};", 3, EXPECTED_ENTRY),
            ("A {\n M required;", 2, EXPECTED_ENTRY),
            ("A {};\nA {};", 2, "an earlier section has the same name"),
            ("M required a=b;", 1, EXPECTED_SECTION),
        ] {
            assert_eq!(parse_file(text).err(), Some(FileError { line, reason }), "{text}");
        }
    }
}
