//! Parses the structure of a regular expression in the syntax of RE2/J: its groups, flags, alternatives and repetitions.

use std::collections::BTreeSet;
use std::mem;

use regex_syntax::hir::{Class, ClassUnicode, Hir, Look, Repetition};

use super::classes::Classes;
use super::cursor::{Counts, Cursor};
use super::{Alphabet, PatternError};

/// The most levels of a parsed expression. Compiling it is recursive, so more could overflow the stack.
const MAX_DEPTH: usize = 250;

/// The flags that affect which names match. `U` does not, because it only chooses among the ways to match a name.
#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    is_multi_line: bool,
    dot_matches_newline: bool,
}

/// A parsed part of the expression.
struct Part {
    hir: Hir,
    /// The number of levels above the part's deepest character.
    depth: usize,
}

impl Part {
    fn new(hir: Hir, depth: usize) -> Result<Self, PatternError> {
        if depth > MAX_DEPTH {
            Err(PatternError::TooLarge)
        } else {
            Ok(Self { hir, depth })
        }
    }

    /// Joins `parts` into a sequence or a choice.
    fn join(parts: Vec<Self>, join: fn(Vec<Hir>) -> Hir) -> Result<Self, PatternError> {
        let deepest = parts.iter().map(|part| part.depth).max().unwrap_or(0);
        let depth = deepest + usize::from(parts.len() > 1);
        Self::new(join(parts.into_iter().map(|part| part.hir).collect()), depth)
    }
}

/// The whole expression or a group in parentheses, as far as it has been read.
#[derive(Default)]
struct Group {
    flags: Flags,
    /// The alternatives before the last `|`.
    alternatives: Vec<Part>,
    /// The parts after the last `|`.
    sequence: Vec<Part>,
}

impl Group {
    fn end_alternative(&mut self) -> Result<(), PatternError> {
        let sequence = mem::take(&mut self.sequence);
        self.alternatives.push(Part::join(sequence, Hir::concat)?);
        Ok(())
    }

    fn end(mut self) -> Result<Part, PatternError> {
        self.end_alternative()?;
        Part::join(self.alternatives, Hir::alternation)
    }
}

struct Parser<'a> {
    cursor: Cursor<'a>,
    classes: Classes,
    group: Group,
    /// The open groups around `group`, from the outermost on.
    outer_groups: Vec<Group>,
    group_names: BTreeSet<&'a str>,
    /// Whether the last thing read was a repetition. RE2/J counts a literal `{` as one too.
    follows_repetition: bool,
}

pub fn parse(text: &str, alphabet: Alphabet) -> Result<Hir, PatternError> {
    let mut parser = Parser {
        cursor: Cursor::new(text),
        classes: Classes::new(alphabet),
        group: Group::default(),
        outer_groups: Vec::new(),
        group_names: BTreeSet::new(),
        follows_repetition: false,
    };
    while parser.read_next()? {}
    if !parser.outer_groups.is_empty() {
        return Err(parser.cursor.error("a ) is missing"));
    }
    Ok(parser.group.end()?.hir)
}

impl Parser<'_> {
    /// Reads one character, class, operator or parenthesis. Returns `false` at the end of the expression.
    fn read_next(&mut self) -> Result<bool, PatternError> {
        let flags = self.group.flags;
        self.classes.ignores_case = flags.ignores_case;
        if let Some(class) = self.classes.escaped(&mut self.cursor)? {
            self.push_class(class);
            self.follows_repetition = false;
            return Ok(true);
        }
        let Some(next) = self.cursor.next_char() else {
            return Ok(false);
        };
        match next {
            '(' => self.open_group()?,
            ')' => self.close_group()?,
            '|' => self.group.end_alternative()?,
            '^' if flags.is_multi_line => self.push(Hir::look(Look::StartLF)),
            '$' if flags.is_multi_line => self.push(Hir::look(Look::EndLF)),
            '^' => self.push(Hir::look(Look::Start)),
            '$' => self.push(Hir::look(Look::End)),
            '.' => self.push_class(self.classes.dot(flags.dot_matches_newline)),
            '[' => {
                let class = self.classes.bracketed(&mut self.cursor)?;
                self.push_class(class);
            }
            '*' => self.repeat(Counts { min: 0, max: None })?,
            '+' => self.repeat(Counts { min: 1, max: None })?,
            '?' => self.repeat(Counts { min: 0, max: Some(1) })?,
            '{' => match self.cursor.repeat_counts()? {
                Some(counts) => self.repeat(counts)?,
                None => self.push_literal('{'.into())?,
            },
            '\\' => self.read_escape()?,
            other => self.push_literal(other.into())?,
        }
        self.follows_repetition = matches!(next, '*' | '+' | '?' | '{');
        Ok(true)
    }

    fn push(&mut self, hir: Hir) {
        self.group.sequence.push(Part { hir, depth: 0 });
    }

    fn push_class(&mut self, class: ClassUnicode) {
        self.push(Hir::class(Class::Unicode(class)));
    }

    fn push_literal(&mut self, code_point: u32) -> Result<(), PatternError> {
        let class = self.classes.literal(code_point)?;
        self.push_class(class);
        Ok(())
    }

    /// Reads what follows a backslash that does not start a class.
    fn read_escape(&mut self) -> Result<(), PatternError> {
        let assertions = [
            ("A", Look::Start),
            ("z", Look::End),
            ("b", Look::WordAscii),
            ("B", Look::WordAsciiNegate),
        ];
        if let Some((_, look)) = assertions
            .into_iter()
            .find(|(letter, _)| self.cursor.skip(letter))
        {
            self.push(Hir::look(look));
            Ok(())
        } else if self.cursor.skip("Q") {
            let quoted = self
                .cursor
                .take_until(r"\E")
                .unwrap_or_else(|| mem::take(&mut self.cursor.rest));
            quoted.chars().try_for_each(|c| self.push_literal(c.into()))
        } else {
            let code_point = self.cursor.escaped_code_point()?;
            self.push_literal(code_point)
        }
    }

    /// Repeats the last part.
    fn repeat(&mut self, Counts { min, max }: Counts) -> Result<(), PatternError> {
        if self.follows_repetition {
            return Err(self
                .cursor
                .error("a repetition follows another, or a { that is not escaped"));
        }
        let Some(part) = self.group.sequence.pop() else {
            return Err(self.cursor.error("there is nothing to repeat"));
        };
        // A lazy repetition matches the same whole names as a greedy one.
        self.cursor.skip("?");
        let repetition = Hir::repetition(Repetition {
            min,
            max,
            greedy: true,
            sub: Box::new(part.hir),
        });
        self.group.sequence.push(Part::new(repetition, part.depth + 1)?);
        Ok(())
    }

    /// Reads what follows an opening parenthesis. A form such as `(?i)` only changes the flags of the current group.
    fn open_group(&mut self) -> Result<(), PatternError> {
        let mut flags = self.group.flags;
        if self.cursor.skip("?P<") || self.cursor.skip("?<") {
            self.read_group_name()?;
        } else if self.cursor.skip("?") && self.read_flags(&mut flags)? == ')' {
            self.group.flags = flags;
            return Ok(());
        }
        let inner = Group {
            flags,
            ..Group::default()
        };
        self.outer_groups.push(mem::replace(&mut self.group, inner));
        Ok(())
    }

    fn close_group(&mut self) -> Result<(), PatternError> {
        let outer = self
            .outer_groups
            .pop()
            .ok_or_else(|| self.cursor.error("a ) closes no group"))?;
        let inner = mem::replace(&mut self.group, outer);
        self.group.sequence.push(inner.end()?);
        Ok(())
    }

    fn read_group_name(&mut self) -> Result<(), PatternError> {
        let name = self.cursor.take_until(">").unwrap_or_default();
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            Err(self
                .cursor
                .error("a group's name is invalid, or a lookbehind is used"))
        } else if !self.group_names.insert(name) {
            Err(self.cursor.error("two groups have the same name"))
        } else {
            Ok(())
        }
    }

    /// Applies flags such as `i-s` to `flags`, and returns the `:` or `)` that ends them.
    fn read_flags(&mut self, flags: &mut Flags) -> Result<char, PatternError> {
        let mut turns_on = true;
        let mut follows_minus = false;
        loop {
            let next = self.cursor.next_char();
            match next {
                Some('i') => flags.ignores_case = turns_on,
                Some('m') => flags.is_multi_line = turns_on,
                Some('s') => flags.dot_matches_newline = turns_on,
                Some('U') => {}
                Some('-') if turns_on => turns_on = false,
                Some(end @ (':' | ')')) if !follows_minus => return Ok(end),
                _ => return Err(self.cursor.error("a flag or a kind of group is not supported")),
            }
            follows_minus = next == Some('-');
        }
    }
}
