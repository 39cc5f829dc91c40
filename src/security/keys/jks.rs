//! Reads a store in JKS or JCEKS, Java's own formats. The `jks` crate is not used, because it allocates whatever a
//! length in the file asks for, and cannot open a trust store without its password.
//!
//! A store has a magic number, a version, a list of entries, and a SHA-1 checksum that covers the password too.

use bytes::Buf;
use openssl::sha::sha1;
use openssl::x509::X509;

use super::{Contents, StoreError, StoredKey, parse_certificate};

pub(super) const SHA1_BYTES: usize = 20;
const PRIVATE_KEY_ENTRY: u32 = 1;
const TRUSTED_CERTIFICATE_ENTRY: u32 = 2;
/// Only JCEKS has this kind. It is a serialized Java object without a length, so it cannot be skipped.
const SECRET_KEY_ENTRY: u32 = 3;
/// The format hashes these words between the password and the contents.
const CHECKSUM_WORDS: &[u8] = b"Mighty Aphrodite";
const CUT_SHORT: StoreError = StoreError::Damaged("it ends too early");

/// Parses a store. As in Java, the checksum is verified only if there is a password.
pub(super) fn parse(bytes: &[u8], password: Option<&str>) -> Result<Contents, StoreError> {
    let (body, checksum) = bytes.split_last_chunk::<SHA1_BYTES>().ok_or(CUT_SHORT)?;
    if let Some(password) = password
        && sha1(&[&utf16(password), CHECKSUM_WORDS, body].concat()) != *checksum
    {
        return Err(StoreError::WrongPassword);
    }
    let mut reader = Reader(body);
    let _magic = reader.number()?;
    if reader.number()? != 2 {
        return Err(StoreError::Damaged("its JKS version is not 2"));
    }
    let mut contents = Contents::default();
    for _ in 0..reader.number()? {
        let kind = reader.number()?;
        let _alias = reader.text()?;
        let _creation_time = reader.take(8)?;
        match kind {
            TRUSTED_CERTIFICATE_ENTRY => contents.trusted.push(reader.certificate()?),
            PRIVATE_KEY_ENTRY => {
                let key = StoredKey::Java(reader.bytes()?.to_vec());
                let chain = (0..reader.number()?).map(|_| reader.certificate());
                let chain: Vec<_> = chain.collect::<Result<_, _>>()?;
                contents.trusted.extend(chain.first().cloned());
                if contents.key.is_none() {
                    (contents.key, contents.chain) = (Some(key), chain);
                }
            }
            SECRET_KEY_ENTRY => return Err(StoreError::SecretKey),
            _ => return Err(StoreError::Damaged("an entry is of an unknown kind")),
        }
    }
    Ok(contents)
}

pub(super) fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// The part of a store that is still unread.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], StoreError> {
        self.0.split_off(..len).ok_or(CUT_SHORT)
    }

    fn number(&mut self) -> Result<u32, StoreError> {
        self.0.try_get_u32().map_err(|_| CUT_SHORT)
    }

    fn text(&mut self) -> Result<&'a [u8], StoreError> {
        let len = self.0.try_get_u16().map_err(|_| CUT_SHORT)?;
        self.take(len.into())
    }

    fn bytes(&mut self) -> Result<&'a [u8], StoreError> {
        let len = self.number()?;
        self.take(len as usize)
    }

    fn certificate(&mut self) -> Result<X509, StoreError> {
        let _type = self.text()?;
        parse_certificate(self.bytes()?)
    }
}
