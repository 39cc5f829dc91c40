//! Parses `Debug` output into a JSON tree. That is the only way to walk the fields of the `kafka-protocol` crate's
//! messages by name.

use serde_json::{Map, Value};

/// Parses all of `text`. Wrappers such as `Some(..)` are dropped, and escapes in strings stay as they are.
pub fn parse(mut text: &str) -> Value {
    let value = value(&mut text);
    assert_eq!(text, "");
    value
}

/// Skips `token` if `text` starts with it after any spaces, and returns whether it did.
fn skip_token(text: &mut &str, token: &str) -> bool {
    text.trim_start()
        .strip_prefix(token)
        .map(|rest| *text = rest)
        .is_some()
}

/// Takes the identifier or number at the start of `text`, after any spaces. Returns an empty string if there is none.
fn take_word<'a>(text: &mut &'a str) -> &'a str {
    let rest = text.trim_start();
    let end = rest
        .find(|c: char| !c.is_alphanumeric() && !['_', '-', '.'].contains(&c))
        .unwrap_or(rest.len());
    *text = &rest[end..];
    &rest[..end]
}

fn value(text: &mut &str) -> Value {
    let name = take_word(text);
    if skip_token(text, "\"") {
        let mut is_escaped = false;
        let closes = |c| {
            let was_escaped = is_escaped;
            is_escaped = c == '\\' && !was_escaped;
            c == '"' && !was_escaped
        };
        let (string, rest) = text.split_once(closes).unwrap();
        *text = rest;
        string.into()
    } else if skip_token(text, "(") {
        let inner = value(text);
        assert!(skip_token(text, ")"));
        inner
    } else if skip_token(text, "[") {
        let mut elements = Vec::new();
        while !skip_token(text, "]") {
            elements.push(value(text));
            skip_token(text, ",");
        }
        elements.into()
    } else if skip_token(text, "{") {
        let mut fields = Map::new();
        while !skip_token(text, "}") {
            let field = take_word(text);
            assert!(skip_token(text, ":"));
            fields.insert(field.into(), value(text));
            skip_token(text, ",");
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
