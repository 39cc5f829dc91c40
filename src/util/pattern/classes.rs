//! Reads the parts of a regular expression that stand for one character out of a set, such as `[a-z]`, `\d` and `\pL`.

use regex_syntax::ast::ClassAsciiKind;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};

use super::cursor::Cursor;
use super::{Alphabet, PatternError};

/// The general categories and the scripts of Unicode 6.0, which RE2/J knows by exactly these names. The classes that
/// need another definition than `regex_syntax` has are in [`unicode_class`].
const UNICODE_NAMES: &str = "
    Any Cc Cf Co L Ll Lm Lo Lt Lu M Mc Me Mn N Nd Nl No P Pc Pd Pe Pf Pi Po Ps S Sc Sk Sm So Z Zl Zp Zs
    Arabic Armenian Avestan Balinese Bamum Batak Bengali Bopomofo Brahmi Braille Buginese Buhid Canadian_Aboriginal
    Carian Cham Cherokee Common Coptic Cuneiform Cypriot Cyrillic Deseret Devanagari Egyptian_Hieroglyphs Ethiopic
    Georgian Glagolitic Gothic Greek Gujarati Gurmukhi Han Hangul Hanunoo Hebrew Hiragana Imperial_Aramaic Inherited
    Inscriptional_Pahlavi Inscriptional_Parthian Javanese Kaithi Kannada Katakana Kayah_Li Kharoshthi Khmer Lao Latin
    Lepcha Limbu Linear_B Lisu Lycian Lydian Malayalam Mandaic Meetei_Mayek Mongolian Myanmar New_Tai_Lue Nko Ogham
    Ol_Chiki Old_Italic Old_Persian Old_South_Arabian Old_Turkic Oriya Osmanya Phags_Pa Phoenician Rejang Runic
    Samaritan Saurashtra Shavian Sinhala Sundanese Syloti_Nagri Syriac Tagalog Tagbanwa Tai_Le Tai_Tham Tai_Viet Tamil
    Telugu Thaana Thai Tibetan Tifinagh Ugaritic Vai Yi
";
/// ASCII, and the long s and the Kelvin sign, which are the only other characters that have a case in ASCII.
const ASCII_IN_ANY_CASE: [(char, char); 3] =
    [('\0', '\x7f'), ('\u{17f}', '\u{17f}'), ('\u{212a}', '\u{212a}')];

/// The most work for one expression's classes, so that it cannot hold up a shard. Finding the other cases of one
/// character counts as 1, and this much takes some milliseconds.
const MAX_WORK: usize = 4_000_000;
/// The work of looking up one Unicode class.
const UNICODE_CLASS_WORK: usize = 10_000;

/// Builds the classes of one expression.
pub struct Classes {
    alphabet: Alphabet,
    pub ignores_case: bool,
    work: usize,
}

impl Classes {
    pub fn new(alphabet: Alphabet) -> Self {
        Self {
            alphabet,
            ignores_case: false,
            work: 0,
        }
    }

    /// Returns the class that one literal character matches.
    pub fn literal(&mut self, code_point: u32) -> Result<ClassUnicode, PatternError> {
        self.finish(range(code_point, code_point), false)
    }

    /// Returns the class that a dot matches.
    pub fn dot(&self, matches_newline: bool) -> ClassUnicode {
        let mut class = class_of((!matches_newline).then_some(('\n', '\n')));
        class.negate();
        self.within_alphabet(class)
    }

    /// Reads what follows the opening bracket of a class.
    pub fn bracketed(&mut self, cursor: &mut Cursor<'_>) -> Result<ClassUnicode, PatternError> {
        let is_negated = cursor.skip("^");
        let mut ranges = Vec::new();
        // The first item is read before looking for the end, because a closing bracket there stands for itself.
        loop {
            ranges.extend_from_slice(self.bracketed_item(cursor)?.ranges());
            if cursor.skip("]") {
                break;
            }
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        Ok(self.within_alphabet(class))
    }

    fn bracketed_item(&mut self, cursor: &mut Cursor<'_>) -> Result<ClassUnicode, PatternError> {
        if let Some(class) = self.posix(cursor)? {
            return Ok(class);
        }
        if let Some(class) = self.escaped(cursor)? {
            return Ok(class);
        }
        let code_point = |cursor: &mut Cursor<'_>| match cursor.next_char() {
            Some('\\') => cursor.escaped_code_point(),
            Some(other) => Ok(other.into()),
            None => Err(cursor.error("a ] is missing")),
        };
        let first = code_point(cursor)?;
        let is_range = !cursor.rest.starts_with("-]") && cursor.skip("-");
        let last = if is_range { code_point(cursor)? } else { first };
        if last < first {
            return Err(cursor.error("a range of characters runs backwards"));
        }
        self.finish(range(first, last), false)
    }

    /// Reads a class such as `[:alpha:]`, if one comes next.
    fn posix(&mut self, cursor: &mut Cursor<'_>) -> Result<Option<ClassUnicode>, PatternError> {
        let Some(start) = cursor
            .rest
            .starts_with("[:")
            .then(|| cursor.take_until(":]"))
            .flatten()
        else {
            return Ok(None);
        };
        let (name, is_negated) = without_caret(start.strip_prefix("[:").unwrap_or_default());
        let class = ClassAsciiKind::from_name(name).and_then(|_| library_class(&format!("[[:{name}:]]")));
        let class = class.ok_or_else(|| cursor.error("a POSIX class is unknown"))?;
        self.finish(class, is_negated).map(Some)
    }

    /// Reads a class such as `\d` or `\p{Greek}`, if one comes next. An upper-case letter negates the class.
    pub fn escaped(&mut self, cursor: &mut Cursor<'_>) -> Result<Option<ClassUnicode>, PatternError> {
        let [b'\\', letter, ..] = *cursor.rest.as_bytes() else {
            return Ok(None);
        };
        let ranges: &[_] = match letter {
            b'd' | b'D' => &[('0', '9')],
            b's' | b'S' => &[('\t', '\n'), ('\x0c', '\r'), (' ', ' ')],
            b'w' | b'W' => &[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')],
            b'p' | b'P' => {
                cursor.rest = &cursor.rest[2..];
                return self.unicode(cursor, letter == b'P').map(Some);
            }
            _ => return Ok(None),
        };
        cursor.rest = &cursor.rest[2..];
        self.finish(class_of(ranges.iter().copied()), letter.is_ascii_uppercase())
            .map(Some)
    }

    /// Reads the name of a Unicode class, which is one letter or is in braces.
    fn unicode(&mut self, cursor: &mut Cursor<'_>, is_negated: bool) -> Result<ClassUnicode, PatternError> {
        self.add_work(UNICODE_CLASS_WORK)?;
        let name = match cursor.next_char() {
            Some('{') => cursor.take_until("}").unwrap_or_default().to_owned(),
            letter => String::from_iter(letter),
        };
        let (name, has_caret) = without_caret(&name);
        let class = unicode_class(name).ok_or_else(|| cursor.error("a Unicode class is unknown"))?;
        // RE2/J does not let this one category match the other case.
        let ignores_case = self.ignores_case;
        self.ignores_case &= name != "Ll";
        let class = self.finish(class, is_negated != has_caret);
        self.ignores_case = ignores_case;
        class
    }

    /// Adds the other cases if case is ignored, and then negates the class if asked to. In the other order, `(?i)\W`
    /// would match `k`, as a case of the Kelvin sign.
    fn finish(&mut self, mut class: ClassUnicode, is_negated: bool) -> Result<ClassUnicode, PatternError> {
        if self.ignores_case {
            if self.alphabet == Alphabet::Ascii {
                class.intersect(&class_of(ASCII_IN_ANY_CASE));
            }
            self.add_work(class.iter().map(ClassUnicodeRange::len).sum())?;
            class.case_fold_simple();
        }
        if is_negated {
            class.negate();
        }
        Ok(self.within_alphabet(class))
    }

    fn within_alphabet(&self, mut class: ClassUnicode) -> ClassUnicode {
        if self.alphabet == Alphabet::Ascii {
            class.intersect(&class_of([('\0', '\x7f')]));
        }
        class
    }

    fn add_work(&mut self, work: usize) -> Result<(), PatternError> {
        self.work += work;
        if self.work > MAX_WORK {
            Err(PatternError::TooLarge)
        } else {
            Ok(())
        }
    }
}

/// Removes the caret that negates a class from its name, and returns whether there was one.
fn without_caret(name: &str) -> (&str, bool) {
    name.strip_prefix('^').map_or((name, false), |name| (name, true))
}

fn class_of(ranges: impl IntoIterator<Item = (char, char)>) -> ClassUnicode {
    ClassUnicode::new(
        ranges
            .into_iter()
            .map(|(first, last)| ClassUnicodeRange::new(first, last)),
    )
}

/// Returns the characters from one code point to another. Surrogates are left out, because no name holds one.
fn range(first: u32, last: u32) -> ClassUnicode {
    let first = char::from_u32(first).unwrap_or('\u{e000}');
    let last = char::from_u32(last).unwrap_or('\u{d7ff}');
    class_of((first <= last).then_some((first, last)))
}

fn unicode_class(name: &str) -> Option<ClassUnicode> {
    match name {
        // RE2/J leaves the unassigned code points out of this category.
        "C" => library_class(r"[\p{Cc}\p{Cf}\p{Co}]"),
        // These are the surrogates.
        "Cs" => Some(ClassUnicode::empty()),
        "Unknown" => library_class(r"[\p{Cn}\p{Co}]"),
        _ if UNICODE_NAMES.split_ascii_whitespace().any(|known| known == name) => {
            library_class(&format!(r"\p{{{name}}}"))
        }
        _ => None,
    }
}

/// Returns the characters of a class that is written in the syntax of `regex_syntax`.
fn library_class(text: &str) -> Option<ClassUnicode> {
    match regex_syntax::parse(text).ok()?.into_kind() {
        HirKind::Class(Class::Unicode(class)) => Some(class),
        // The library turns a class of one character, such as `\p{Zl}`, into a literal.
        HirKind::Literal(literal) => Some(class_of(str::from_utf8(&literal.0).ok()?.chars().map(|c| (c, c)))),
        _ => None,
    }
}
