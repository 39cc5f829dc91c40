//! Turns a certificate into the name of a user, by Kafka's `ssl.principal.mapping.rules`.

use std::str::FromStr;

use regex::bytes::{Regex, RegexBuilder};

pub use super::subject::subject_of;

pub const USER_PREFIX: &str = "User:";
pub const ANONYMOUS: &str = "User:ANONYMOUS";

#[derive(Clone, Debug)]
enum Rule {
    Default,
    Rewrite { pattern: Regex, replacement: String, case: Option<fn(&str) -> String> },
}

/// The first rule that matches a subject gives its name.
#[derive(Clone, Debug)]
pub struct NameRules(Vec<Rule>);

impl Default for NameRules {
    fn default() -> Self {
        Self(vec![Rule::Default])
    }
}

impl NameRules {
    pub fn principal_of(&self, subject: &str) -> Result<String, String> {
        let name = self.0.iter().find_map(|rule| match rule {
            Rule::Default => Some(subject.to_owned()),
            Rule::Rewrite { pattern, replacement, case } => {
                let mut name = Vec::new();
                pattern.captures(subject.as_bytes())?.expand(replacement.as_bytes(), &mut name);
                Some(case.unwrap_or(str::to_owned)(&String::from_utf8_lossy(&name)))
            }
        });
        let name = name.filter(|name| !name.is_empty());
        name.map(|name| format!("{USER_PREFIX}{name}"))
            .ok_or_else(|| format!("no rule gives a name to its certificate's subject {subject:?}"))
    }
}

/// Splits at the first slash that no backslash escapes.
fn until_slash(text: &str) -> Option<(String, &str)> {
    let mut is_escaped = false;
    let (before, after) = text.split_once(|character| {
        let ends = character == '/' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        ends
    })?;
    Some((before.replace("\\/", "/"), after))
}

/// Java ends a group's number at the first letter, and the `regex` crate would read on.
fn brace_groups(replacement: &str) -> String {
    let mut parts = replacement.split('$');
    let mut braced = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (number, rest) = part.split_at(part.bytes().take_while(u8::is_ascii_digit).count());
        braced += &if number.is_empty() { format!("${rest}") } else { format!("${{{number}}}{rest}") };
    }
    braced
}

impl FromStr for NameRules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        let mut rest = text.trim();
        while !rest.is_empty() {
            let malformed = format!("expected DEFAULT or RULE:PATTERN/REPLACEMENT/[L|U] at '{rest}'");
            if let Some(after) = rest.strip_prefix("DEFAULT") {
                rules.push(Rule::Default);
                rest = after;
            } else {
                let (pattern, after) = rest.strip_prefix("RULE:").and_then(until_slash).ok_or(&malformed)?;
                let (replacement, after) = until_slash(after).ok_or(&malformed)?;
                let case: Option<fn(&str) -> String> = match after.chars().next() {
                    Some('L') => Some(str::to_lowercase),
                    Some('U') => Some(str::to_uppercase),
                    _ => None,
                };
                let whole = RegexBuilder::new(&format!("^(?:{pattern})$")).unicode(false).build();
                let pattern =
                    whole.map_err(|error| format!("'{pattern}' is no regular expression: {error}"))?;
                rules.push(Rule::Rewrite { pattern, replacement: brace_groups(&replacement), case });
                rest = &after[usize::from(case.is_some())..];
            }
            rest = match rest.trim_start() {
                "" => "",
                more => more.strip_prefix(',').ok_or(malformed)?.trim_start(),
            };
        }
        Ok(if rules.is_empty() { Self::default() } else { Self(rules) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_the_whole_subject_gives_the_name() {
        let rules: NameRules =
            r"RULE:^CN=(.*?),OU=Services$/$1_app/L , RULE:CN=(\w+)\/(\w+)/$2@$1/U, DEFAULT".parse().unwrap();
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
