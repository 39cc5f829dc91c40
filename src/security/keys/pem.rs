//! Reads certificates and a private key in PEM. White space does not matter, because a properties file or a variable
//! often has spaces, or nothing at all, in place of the line breaks.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use openssl::pkey::{PKey, Private};

use super::{Contents, StoreError, StoredKey, enable_old_ciphers, parse_certificate};

/// The length of a line of base64. OpenSSL insists on it in a block that has headers.
const LINE_LENGTH: usize = 64;

/// The text from one BEGIN line to its END line.
struct Block {
    /// The words after BEGIN, such as `PRIVATE KEY`.
    label: String,
    /// The lines such as `Proc-Type: 4,ENCRYPTED`, which only OpenSSL's traditional encrypted keys have.
    headers: String,
    base64: String,
}

impl Block {
    /// Parses the text that follows `-----BEGIN`.
    fn parse(text: &str) -> Option<Self> {
        let (label, rest) = text.split_once("-----")?;
        let (body, _) = rest.split_once("-----END")?;
        let (mut headers, mut base64) = (String::new(), String::new());
        let mut words = body.split_whitespace();
        while let Some(word) = words.next() {
            if word.ends_with(':') {
                headers += &format!("{word} {}\n", words.next()?);
            } else {
                base64 += word;
            }
        }
        Some(Self {
            label: label.split_whitespace().collect::<Vec<_>>().join(" "),
            headers,
            base64,
        })
    }
}

/// A private key, which may be encrypted.
pub(super) struct Key(Block);

impl Key {
    pub(super) fn decrypt(&self, password: &str) -> Result<PKey<Private>, StoreError> {
        let is_encrypted = self.0.label.starts_with("ENCRYPTED") || !self.0.headers.is_empty();
        let failure = if is_encrypted {
            enable_old_ciphers();
            StoreError::WrongKeyPassword
        } else {
            StoreError::Damaged("its private key cannot be parsed")
        };
        PKey::private_key_from_pem_passphrase(&self.with_line_breaks(), password.as_bytes())
            .map_err(|_| failure)
    }

    fn with_line_breaks(&self) -> Vec<u8> {
        let Block {
            label,
            headers,
            base64,
        } = &self.0;
        let blank_line = if headers.is_empty() { "" } else { "\n" };
        let mut pem = format!("-----BEGIN {label}-----\n{headers}{blank_line}").into_bytes();
        for line in base64.as_bytes().chunks(LINE_LENGTH) {
            pem.extend(line);
            pem.push(b'\n');
        }
        pem.extend(format!("-----END {label}-----\n").bytes());
        pem
    }
}

/// Returns the certificates in their order, and the first private key. Anything else is skipped.
pub(super) fn parse(bytes: &[u8]) -> Result<Contents, StoreError> {
    // A byte order mark may say that the text is UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut contents = Contents::default();
    for text in text.split("-----BEGIN").skip(1) {
        let block = Block::parse(text).ok_or(StoreError::Damaged("a BEGIN line has no END line"))?;
        if matches!(&*block.label, "CERTIFICATE" | "X509 CERTIFICATE") {
            let der = STANDARD.decode(&block.base64);
            let der = der.map_err(|_| StoreError::Damaged("a certificate is not base64"))?;
            contents.chain.push(parse_certificate(&der)?);
        } else if block.label.ends_with("PRIVATE KEY") {
            contents.key.get_or_insert(StoredKey::Pem(Key(block)));
        }
    }
    contents.trusted = contents.chain.clone();
    Ok(contents)
}
