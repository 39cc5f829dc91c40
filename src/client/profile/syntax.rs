//! Splits a client file into its properties, so that a password is the same as for the file's own client. To Java a
//! backslash starts an escape and each byte is a letter of Latin-1. librdkafka's tools take the bytes as they are.

use std::borrow::Cow;
use std::path::Path;

use encoding_rs::mem::decode_latin1;

use super::ProfileError;
use crate::config::{ConfigFileError, Property, parse_properties};
use crate::util::bounded;

const MAX_FILE_BYTES: usize = 4 << 20;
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
const JAVA_NAMES: [&str; 9] = [
    "config.providers",
    "sasl.jaas.config",
    "sasl.oauthbearer.client.credentials.",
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
const MISREAD_LETTER: &str = "it is read as Latin-1, as Kafka's Java tools read it, although the file is UTF-8; if the \
     password is refused, write each letter beyond ASCII as \\uXXXX";
const AMBIGUOUS_SPACE: &str = "the space after the equals sign is dropped, but kcat would keep it";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Client {
    Java,
    Librdkafka,
}

/// Returns the file's properties, and adds a warning for each password that its own client may read differently
/// from what it looks like.
pub(super) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Property>, ProfileError> {
    let bytes = bounded::read_file(path, MAX_FILE_BYTES).map_err(|error| {
        let path = path.to_owned();
        ProfileError::Unreadable(ConfigFileError::Unreadable { path, error })
    })?;
    // A file that is not Unicode is in Latin-1, as Java expects.
    let (text, is_unicode) = match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => (text, true),
        _ => (decode_latin1(&bytes), false),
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
    let for_java = lines.collect::<Vec<_>>().join("\n");
    let mut properties = parse(path, &for_java)?;
    if is_unicode {
        let as_latin_1 = parse(path, &decode_latin1(for_java.as_bytes()))?;
        use_javas_secrets(&mut properties, &as_latin_1, warnings);
    }
    for property in properties.iter_mut().filter(|it| is_literal(&it.name)) {
        let name = property.name.as_str();
        let Some((_, written)) = text.lines().filter_map(entry).rfind(|(other, _)| *other == name) else {
            continue;
        };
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
    }
    Ok(properties)
}

fn parse(path: &Path, text: &str) -> Result<Vec<Property>, ProfileError> {
    parse_properties(path, text).map_err(|error| {
        let path = path.to_owned();
        ProfileError::Unreadable(ConfigFileError::Syntax { path, error })
    })
}

/// Gives each secret the value that it has for Java. Other values stay UTF-8, so that a path still leads to its file.
fn use_javas_secrets(properties: &mut [Property], as_latin_1: &[Property], warnings: &mut Vec<String>) {
    let is_secret =
        |name: &str| name == "sasl.jaas.config" || name.ends_with(".password") || name.ends_with(".secret");
    for property in properties.iter_mut().filter(|it| is_secret(&it.name)) {
        let javas = as_latin_1.iter().find(|other| other.name == property.name);
        if let Some(javas) = javas.filter(|javas| javas.value != property.value) {
            property.value.clone_from(&javas.value);
            warnings.push(property.error_with_name(MISREAD_LETTER));
        }
    }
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
