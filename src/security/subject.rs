//! Writes a certificate's subject as Java's `X500Principal.getName` does, so that Kafka's ACLs name the same users.

use x509_cert::Certificate;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::{Decode, Encode, Tag, Tagged};
use x509_cert::name::Name;

/// The only attributes that RFC 2253 has a name for. Any other is written as its number, with its value in hexadecimal.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.25", "DC"),
    ("0.9.2342.19200300.100.1.1", "UID"),
];

/// Such as `CN=orders,O=Shop`.
pub fn subject_of(certificate: &[u8]) -> Result<String, String> {
    let subject =
        Certificate::from_der(certificate).and_then(|it| write_name(it.tbs_certificate().subject()));
    subject.map_err(|error| format!("its certificate is malformed: {error}"))
}

fn write_name(name: &Name) -> x509_cert::der::Result<String> {
    let mut parts = Vec::new();
    for part in name.iter_rdn() {
        parts.push(part.iter().map(write_attribute).collect::<Result<Vec<_>, _>>()?.join("+"));
    }
    parts.reverse();
    Ok(parts.join(","))
}

fn write_attribute(attribute: &AttributeTypeAndValue) -> x509_cert::der::Result<String> {
    let number = attribute.oid.to_string();
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == number).map(|(_, keyword)| *keyword);
    Ok(match keyword.zip(text_of(attribute.value.tag(), attribute.value.value())) {
        Some((keyword, text)) => format!("{keyword}={}", escape(&text)),
        None => {
            let digits: String = attribute.value.to_der()?.iter().map(|byte| format!("{byte:02x}")).collect();
            format!("{}=#{digits}", keyword.unwrap_or(&number))
        }
    })
}

/// Java reads the bytes of every kind of string as UTF-8.
fn text_of(tag: Tag, bytes: &[u8]) -> Option<String> {
    use Tag::*;
    matches!(tag, Utf8String | PrintableString | Ia5String | TeletexString | GeneralString | BmpString)
        .then(|| String::from_utf8_lossy(bytes).into_owned())
}

fn escape(text: &str) -> String {
    let is_blank = |character| matches!(character, ' ' | '\r');
    let inner = text.len() - text.trim_start_matches(is_blank).len()..text.trim_end_matches(is_blank).len();
    let mut escaped = String::new();
    for (at, character) in text.char_indices() {
        if character == '\0' {
            escaped.push_str("\\00");
            continue;
        }
        if ",=+<>#;\"\\".contains(character) || !inner.contains(&at) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
