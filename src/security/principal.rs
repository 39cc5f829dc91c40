//! Turns the subject of a certificate into a principal, by the rules of Kafka's `ssl.principal.mapping.rules`.

use std::str::FromStr;

use regex::bytes::{Regex, RegexBuilder};

pub use super::subject::subject_of;

/// The type of every principal that Raudal authenticates.
pub const USER_PREFIX: &str = "User:";
/// The principal of a client that has not authenticated.
pub const ANONYMOUS: &str = "User:ANONYMOUS";

/// The reasons why a certificate that TLS has verified yields no acceptable principal.
#[derive(Debug, thiserror::Error)]
pub enum PrincipalError {
    #[error("its certificate is malformed: {0}")]
    MalformedCertificate(x509_cert::der::Error),
    #[error("no rule gives a name to its certificate's subject {subject:?}")]
    NoMatchingRule { subject: String },
    #[error(
        "it is {principal:?}, and with one authority for clients and nodes only a superuser may be a node"
    )]
    NodeIsNoSuperuser { principal: String },
}

/// The reasons why a list of rules cannot be parsed.
#[derive(Debug, thiserror::Error)]
pub enum NameRulesError {
    #[error("expected DEFAULT or RULE:PATTERN/REPLACEMENT/[L|U] at '{rest}'")]
    Malformed { rest: String },
    #[error("'{pattern}' is no regular expression: {error}")]
    InvalidPattern { pattern: String, error: regex::Error },
}

#[derive(Clone, Debug)]
enum Rule {
    /// Takes the whole subject as the name.
    Default,
    /// Applies to a subject that `pattern` matches as a whole. `case` converts the name to lower or upper case.
    Rewrite {
        pattern: Regex,
        replacement: String,
        case: Option<fn(&str) -> String>,
    },
}

impl Rule {
    /// Returns the name that this rule gives to `subject`, or `None` if the rule does not match.
    fn apply(&self, subject: &str) -> Option<String> {
        let Self::Rewrite {
            pattern,
            replacement,
            case,
        } = self
        else {
            return Some(subject.to_owned());
        };
        let mut name = Vec::new();
        pattern
            .captures(subject.as_bytes())?
            .expand(replacement.as_bytes(), &mut name);
        // The pattern matches bytes, so a group can end inside a character. The partial character becomes U+FFFD.
        Some(case.unwrap_or(str::to_owned)(&String::from_utf8_lossy(&name)))
    }

    /// Parses the rule at the start of `text`, and returns it together with the text that follows.
    fn parse(text: &str) -> Result<(Self, &str), NameRulesError> {
        if let Some(rest) = text.strip_prefix("DEFAULT") {
            return Ok((Self::Default, rest));
        }
        let (pattern, rest) = text
            .strip_prefix("RULE:")
            .and_then(until_slash)
            .ok_or_else(|| malformed(text))?;
        let (replacement, rest) = until_slash(rest).ok_or_else(|| malformed(text))?;
        let case: Option<fn(&str) -> String> = match rest.chars().next() {
            Some('L') => Some(str::to_lowercase),
            Some('U') => Some(str::to_uppercase),
            _ => None,
        };
        let rest = &rest[usize::from(case.is_some())..];
        let anchored = RegexBuilder::new(&format!("^(?:{pattern})$"))
            .unicode(false)
            .build();
        let pattern = anchored.map_err(|error| NameRulesError::InvalidPattern { pattern, error })?;
        Ok((
            Self::Rewrite {
                pattern,
                replacement: brace_groups(&replacement),
                case,
            },
            rest,
        ))
    }
}

fn malformed(rest: &str) -> NameRulesError {
    NameRulesError::Malformed {
        rest: rest.to_owned(),
    }
}

/// A list of mapping rules. The first rule that matches a subject decides the name.
#[derive(Clone, Debug)]
pub struct NameRules(Vec<Rule>);

impl Default for NameRules {
    fn default() -> Self {
        Self(vec![Rule::Default])
    }
}

impl NameRules {
    /// Returns the principal for a certificate's subject. Fails if no rule matches, or if the resulting name is empty.
    pub fn principal_of(&self, subject: &str) -> Result<String, PrincipalError> {
        match self.0.iter().find_map(|rule| rule.apply(subject)) {
            Some(name) if !name.is_empty() => Ok(format!("{USER_PREFIX}{name}")),
            _ => Err(PrincipalError::NoMatchingRule {
                subject: subject.to_owned(),
            }),
        }
    }
}

/// Splits `text` at the first slash that is not escaped by a backslash, and unescapes the slashes before that.
fn until_slash(text: &str) -> Option<(String, &str)> {
    let mut is_escaped = false;
    let (before, after) = text.split_once(|character| {
        let is_end = character == '/' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_end
    })?;
    Some((before.replace("\\/", "/"), after))
}

/// Rewrites each `$1` in a replacement as `${1}`. Java reads `$1_app` as group 1 followed by text, whereas the `regex`
/// crate would look for a group named `1_app`.
fn brace_groups(replacement: &str) -> String {
    let mut parts = replacement.split('$');
    let mut braced = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (number, rest) = part.split_at(part.bytes().take_while(u8::is_ascii_digit).count());
        braced += &if number.is_empty() {
            format!("${rest}")
        } else {
            format!("${{{number}}}{rest}")
        };
    }
    braced
}

/// Parses a list of rules that are separated by commas.
fn parse_rules(text: &str) -> Result<Vec<Rule>, NameRulesError> {
    let mut rules = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let (rule, after_rule) = Rule::parse(rest)?;
        rules.push(rule);
        rest = match after_rule.trim_start() {
            "" => "",
            more => more
                .strip_prefix(',')
                .ok_or_else(|| malformed(rest))?
                .trim_start(),
        };
    }
    Ok(rules)
}

impl FromStr for NameRules {
    type Err = NameRulesError;

    fn from_str(text: &str) -> Result<Self, NameRulesError> {
        let rules = parse_rules(text)?;
        Ok(if rules.is_empty() {
            Self::default()
        } else {
            Self(rules)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_the_whole_subject_gives_the_name() {
        let rules: NameRules =
            r"RULE:^CN=(.*?),OU=Services$/$1_app/L , RULE:CN=(\w+)\/(\w+)/$2@$1/U, DEFAULT"
                .parse()
                .unwrap();
        let named = |subject| rules.principal_of(subject).unwrap();
        assert_eq!(named("CN=Orders,OU=Services"), "User:orders_app");
        assert_eq!(named("CN=a/b"), "User:B@A");
        assert_eq!(named("CN=a/b,O=Shop"), "User:CN=a/b,O=Shop");
    }

    #[test]
    fn a_subject_that_no_rule_names_is_refused_and_so_is_a_malformed_rule() {
        let rules: NameRules = "RULE:CN=(a*)/$1/".parse().unwrap();
        assert!(rules.principal_of("CN=b").is_err() && rules.principal_of("CN=").is_err());
        for text in ["RULE:a/b", "RULE:(/b/", "RULE:a/b/X", "DEFAULTS", "default"] {
            assert!(text.parse::<NameRules>().is_err(), "{text}");
        }
    }
}
