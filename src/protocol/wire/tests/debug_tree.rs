//! Parses `Debug` output into a tree, the only way to walk the oracle's fields by name.

use serde_json::{Map, Value};

/// Wrappers such as `Some(..)` are dropped. Escapes in strings stay as they are.
pub fn parse(mut text: &str) -> Value {
    let value = value(&mut text);
    assert_eq!(text, "");
    value
}

fn eat(text: &mut &str, token: &str) -> bool {
    text.trim_start().strip_prefix(token).map(|rest| *text = rest).is_some()
}

fn word<'a>(text: &mut &'a str) -> &'a str {
    let rest = text.trim_start();
    let end =
        rest.find(|c: char| !c.is_alphanumeric() && !['_', '-', '.'].contains(&c)).unwrap_or(rest.len());
    *text = &rest[end..];
    &rest[..end]
}

fn value(text: &mut &str) -> Value {
    let name = word(text);
    if eat(text, "\"") {
        let mut is_escaped = false;
        let closes = |c| {
            let was_escaped = is_escaped;
            is_escaped = c == '\\' && !was_escaped;
            c == '"' && !was_escaped
        };
        let (string, rest) = text.split_once(closes).unwrap();
        *text = rest;
        string.into()
    } else if eat(text, "(") {
        let inner = value(text);
        assert!(eat(text, ")"));
        inner
    } else if eat(text, "[") {
        let mut elements = Vec::new();
        while !eat(text, "]") {
            elements.push(value(text));
            eat(text, ",");
        }
        elements.into()
    } else if eat(text, "{") {
        let mut fields = Map::new();
        while !eat(text, "}") {
            let field = word(text);
            assert!(eat(text, ":"));
            fields.insert(field.into(), value(text));
            eat(text, ",");
        }
        fields.into()
    } else {
        assert_ne!(name, "", "no value at: {text}");
        match name {
            "None" => Value::Null,
            _ => name.parse().unwrap_or_else(|_| name.into()),
        }
    }
}
