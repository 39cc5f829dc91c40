//! Formats a certificate's subject as Java's `X500Principal.getName` does, so that ACLs that were written for Kafka
//! name the same principals here.

use openssl::x509::X509;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::{Decode, Encode, Tag, Tagged};
use x509_cert::name::Name;

use super::principal::PrincipalError;

/// The object identifiers for which RFC 2253 has a keyword. Any other attribute is written as its identifier, with its
/// value in hexadecimal.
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

/// Returns the subject of a DER-encoded certificate, such as `CN=orders,O=Shop`.
pub fn subject_of(certificate: &[u8]) -> Result<String, PrincipalError> {
    // `x509_cert` gets only the subject, because it refuses certificates that Java accepts, such as one with a long serial
    // number.
    let name = X509::from_der(certificate).and_then(|certificate| certificate.subject_name().to_der());
    let subject = Name::from_der(&name.unwrap_or_default()).and_then(|name| format_name(&name));
    subject.map_err(PrincipalError::MalformedCertificate)
}

/// Formats a distinguished name. RFC 2253 lists the parts in the reverse of their order in the certificate.
fn format_name(name: &Name) -> x509_cert::der::Result<String> {
    let mut parts = Vec::new();
    for part in name.iter_rdn() {
        parts.push(
            part.iter()
                .map(format_attribute)
                .collect::<Result<Vec<_>, _>>()?
                .join("+"),
        );
    }
    parts.reverse();
    Ok(parts.join(","))
}

fn format_attribute(attribute: &AttributeTypeAndValue) -> x509_cert::der::Result<String> {
    let oid = attribute.oid.to_string();
    let keyword = KEYWORDS
        .iter()
        .find(|(known, _)| *known == oid)
        .map(|(_, keyword)| *keyword);
    Ok(
        match keyword.zip(text_of(attribute.value.tag(), attribute.value.value())) {
            Some((keyword, text)) => format!("{keyword}={}", escape(&text)),
            None => {
                let digits: String = attribute
                    .value
                    .to_der()?
                    .iter()
                    .map(|byte| format!("{byte:02x}"))
                    .collect();
                format!("{}=#{digits}", keyword.unwrap_or(&oid))
            }
        },
    )
}

/// Returns an attribute's value as text, or `None` unless it has one of the string types that Java prints as text. Java
/// decodes each of these types as UTF-8 and replaces invalid bytes. The principal must be the same as in Kafka, so this
/// does likewise.
fn text_of(tag: Tag, bytes: &[u8]) -> Option<String> {
    use Tag::*;
    matches!(
        tag,
        Utf8String | PrintableString | Ia5String | TeletexString | GeneralString | BmpString
    )
    .then(|| String::from_utf8_lossy(bytes).into_owned())
}

/// Escapes the special characters, and any blanks at the start or the end of the value.
fn escape(text: &str) -> String {
    let is_blank = |character| matches!(character, ' ' | '\r');
    let leading_blanks = text.len() - text.trim_start_matches(is_blank).len();
    let between_blanks = leading_blanks..text.trim_end_matches(is_blank).len();
    let mut escaped = String::new();
    for (at, character) in text.char_indices() {
        if character == '\0' {
            escaped.push_str("\\00");
            continue;
        }
        if ",=+<>#;\"\\".contains(character) || !between_blanks.contains(&at) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
