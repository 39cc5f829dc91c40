//! Splits a client file into its properties, so that a password is the same as for the file's own client. To Java a
//! backslash starts an escape, and to librdkafka's tools it is a character like any other.

use std::borrow::Cow;
use std::path::Path;

use super::ProfileError;
use crate::config::{ConfigFileError, Property, parse_properties};

/// The credentials that only librdkafka has.
const LIBRDKAFKA_CREDENTIALS: [&str; 3] =
    ["sasl.username", "sasl.password", "sasl.oauthbearer.client.secret"];
/// The passwords that have the same name in both clients.
const SHARED_PASSWORDS: [&str; 2] = ["ssl.key.password", "ssl.keystore.password"];
/// The beginnings of names that only librdkafka has.
const LIBRDKAFKA_NAMES: [&str; 9] = [
    "enable.ssl.",
    "metadata.broker.list",
    "sasl.mechanisms",
    "sasl.password",
    "sasl.username",
    "ssl.ca.",
    "ssl.certificate.",
    "ssl.key.location",
    "ssl.key.pem",
];
/// The beginnings of names that only the Java client has.
const JAVA_NAMES: [&str; 7] = [
    "sasl.jaas.config",
    "ssl.enabled.protocols",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.key",
    "ssl.keystore.type",
    "ssl.protocol",
    "ssl.truststore.",
];
const AMBIGUOUS_BACKSLASH: &str = "a backslash is an escape to Java and a character to librdkafka, and the file's other \
     names do not show which it is for; use only Java's, such as ssl.keystore.type, or only librdkafka's, such as \
     ssl.ca.location";
const AMBIGUOUS_LETTER: &str = "it is read as UTF-8, but Kafka's Java tools would read it as Latin-1; write each letter \
     beyond ASCII as \\uXXXX to get the same value in both";
const AMBIGUOUS_SPACE: &str = "the space after the equals sign is dropped, but kcat would keep it";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Client {
    Java,
    Librdkafka,
}

/// Returns the file's properties, and adds a warning for each password that its own client may read differently.
pub(super) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Property>, ProfileError> {
    let bytes = std::fs::read(path).map_err(|error| {
        let path = path.to_owned();
        ProfileError::Unreadable(ConfigFileError::Unreadable { path, error })
    })?;
    // A file that is not Unicode is in Latin-1, as Java expects.
    let (text, is_unicode) = match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => (text, true),
        _ => (encoding_rs::mem::decode_latin1(&bytes), false),
    };
    let client = client_of(&text);
    let is_literal = |name: &str| {
        LIBRDKAFKA_CREDENTIALS.contains(&name)
            || SHARED_PASSWORDS.contains(&name) && client != Some(Client::Java)
    };
    // A literal value is hidden from the Java parser, for which a backslash could be an error or join two lines.
    let lines = text.lines().map(|line| match entry(line) {
        Some((name, _)) if is_literal(name) => Cow::from(name),
        _ => Cow::from(line),
    });
    let mut properties = parse_properties(path, &lines.collect::<Vec<_>>().join("\n")).map_err(|error| {
        let path = path.to_owned();
        ProfileError::Unreadable(ConfigFileError::Syntax { path, error })
    })?;
    for property in &mut properties {
        let name = property.name.as_str();
        let Some((_, written)) = text.lines().filter_map(entry).rfind(|(other, _)| *other == name) else {
            continue;
        };
        if is_literal(name) {
            // These are the only escapes that kcat removes.
            property.value = written.replace("\\:", ":").replace("\\=", "=");
            if client == Some(Client::Librdkafka)
                && text.contains(&format!("{name}= {written}"))
                && !written.is_empty()
            {
                warnings.push(property.error_with_name(AMBIGUOUS_SPACE));
            }
            if client.is_none() && SHARED_PASSWORDS.contains(&name) && property.value.contains('\\') {
                return Err(ProfileError::invalid(property, AMBIGUOUS_BACKSLASH));
            }
        } else if name == "sasl.jaas.config" || name.ends_with(".password") {
            let has_raw_letter = |letter: char| !letter.is_ascii() && text.contains(letter);
            if is_unicode && property.value.contains(has_raw_letter) {
                warnings.push(property.error_with_name(AMBIGUOUS_LETTER));
            }
        }
    }
    Ok(properties)
}

/// Splits a line at its first equals sign, into a name and a value as written.
fn entry(line: &str) -> Option<(&str, &str)> {
    line.split_once('=')
        .map(|(name, value)| (name.trim(), value.trim()))
}

/// Returns the client that the file is for, if it has names that only one of them knows.
fn client_of(text: &str) -> Option<Client> {
    let has_any = |names: &[&str]| {
        let mut lines = text.lines().map(str::trim_start);
        lines.any(|line| names.iter().any(|name| line.starts_with(name)))
    };
    match (has_any(&JAVA_NAMES), has_any(&LIBRDKAFKA_NAMES)) {
        (true, false) => Some(Client::Java),
        (false, true) => Some(Client::Librdkafka),
        _ => None,
    }
}
